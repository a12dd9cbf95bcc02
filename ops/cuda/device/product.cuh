// A thread for each output of a matmul of integers, which cuBLAS lacks.
template <class T>
__device__ void product(const ProductParams& p) {
  for_each_index(p.space.count, [&](Int i) {
    const Position<max_axes> at(p.space, i);
    const Int a = at.offset(p.a.strides);
    const Int b = at.offset(p.b.strides);
    Wide<T> sum = 0;
    for (Int k = 0; k < p.depth; ++k)
      sum += load<T>(p.a.data, a + k * p.a_step) * load<T>(p.b.data, b + k * p.b_step);
    store<T>(p.output, i, sum);
  });
}
