// Concat, slices at an offset, and gather. Without `Adds`, T is any type of the element's size.
template <class T, bool Adds>
__device__ void copy(const CopyParams& p) {
  for_each_index(p.space.count, [&](Int i) {
    at_position(p.space, i, [&](const auto& at) {
      const Int index =
          p.index.data != nullptr ? load<Int>(p.index.data, at.offset(p.index.strides)) : 0;
      const Int target = at.offset(p.target.strides) + index * p.target_step;
      T value = load<T>(p.source.data, at.offset(p.source.strides) + index * p.source_step);
      if constexpr (Adds) value += load<T>(p.target.data, target);
      store<T>(p.target.data, target, value);
    });
  });
}

// A thread owns some targets of one line, and adds their values in the order listed. So sums need
// no atomics, and have the CPU's bits.
template <class T>
__device__ void scatter_add(const ScatterParams& p) {
  for_each_index(p.space.count * p.partitions, [&](Int partition) {
    const Position<max_axes> at(p.space, take_remainder(partition, p.space.count));
    const Int indices = at.offset(p.index.strides);
    const Int values = at.offset(p.values.strides);
    const Int targets = at.offset(p.target.strides);
    for (Int j = 0; j < p.length; ++j) {
      const Int index = load<Int>(p.index.data, indices + j * p.index_step);
      if ((index & (p.partitions - 1)) != partition) continue;
      const Int target = targets + index * p.target_step;
      store<T>(p.target.data, target,
               load<T>(p.target.data, target) + load<T>(p.values.data, values + j * p.values_step));
    }
  });
}
