// Kernels choose their loops by the lengths of axes, so these try every length around each choice.
#include <random>

#include "tandem/tests/ops/op_table.h"

namespace {

int64_t one_of(std::mt19937& random, const std::vector<int64_t>& choices) {
  return choices[random() % choices.size()];
}

Shape random_shape(std::mt19937& random, int64_t most_elements) {
  for (;;) {
    Shape shape;
    for (int64_t rank = one_of(random, {2, 3, 3, 4}); rank > 0; --rank)
      shape.push_back(one_of(random, {1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 31, 33, 65, 300}));
    if (td::Spec(td::f32, shape).numel() <= most_elements) return shape;
  }
}

// Small whole numbers, exact in any dtype, in a layout with gaps, repeats or swapped axes.
Tensor scattered(std::mt19937& random, const Shape& shape, td::DType dtype) {
  const auto axis = static_cast<int>(random() % shape.size());
  const int last = shape.size() - 1;
  const auto whole = [&](const Shape& sizes) {
    return td::cast(td::floor(td::rand(sizes) * 7), dtype);
  };
  Shape stored = shape;
  switch (random() % 5) {
    case 0: stored[axis] = 1; return td::broadcast_to(whole(stored), shape);
    case 1: std::swap(stored[axis], stored[last]); return td::swapaxes(whole(stored), axis, last);
    case 2: stored[axis] += 2; return td::slice(whole(stored), axis, 1, shape[axis] + 1);
    case 3: stored[axis] *= 2; return td::slice(whole(stored), axis, 0, stored[axis], 2);
    default: return whole(stored);
  }
}

td::DType random_dtype(std::mt19937& random) {
  constexpr std::array dtypes{td::f32, td::f32, td::f64, td::f16, td::u8};
  return dtypes[random() % dtypes.size()];
}

// Reads a view by its strides, with no kernel.
Values elements_of(const Tensor& x) {
  Values elements;
  td::visit_dtype(x.dtype(), [&]<class T>() {
    const T* first = static_cast<const T*>(x.data());
    for_each_index(x.shape(), [&](const Index& index) {
      int64_t offset = 0;
      for (int axis = 0; axis < x.rank(); ++axis) offset += index[axis] * x.strides()[axis];
      elements.push_back(static_cast<double>(first[offset]));
    });
  });
  return elements;
}

}  // namespace

TEST_CASE("short axes: elementwise ops and concat read operands of any layout") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    td::set_num_threads(1 + (trial % 3));
    const Shape shape = random_shape(random, trial % 10 == 0 ? 100000 : 5000);
    const td::DType dtype = random_dtype(random);
    const Tensor a = scattered(random, shape, dtype);
    const Tensor b = scattered(random, shape, dtype);
    INFO("trial ", trial);
    const Values left = elements_of(a);
    const Values right = elements_of(b);
    Values products;
    Values joined;
    for (size_t i = 0; i < left.size(); ++i) products.push_back(left[i] * right[i]);
    for (int64_t row = 0; row < std::ssize(left); row += shape.back()) {
      for (const Values* side : {&left, &right})
        joined.insert(joined.end(), side->begin() + row, side->begin() + row + shape.back());
    }
    CHECK(elements_of(a * b) == products);
    CHECK(elements_of(td::concat({a, b}, -1)) == joined);
    CHECK(elements_of(td::contiguous(a)) == left);
  }
}

TEST_CASE("short axes: a transposed copy is right where its last tiles are short") {
  for (const int64_t rows : {4, 127, 129, 131, 1024}) {
    for (const int64_t columns : {5, 17, 65, 67, 135}) {
      td::set_num_threads(1 + static_cast<int>(columns % 3));
      // As floats, these bits would be NaNs.
      const Tensor all = td::cast(td::arange(rows * columns) + 0x7f800001, td::i32);
      const Tensor x = td::swapaxes(td::reshape(all, {columns, rows}), 0, 1);
      INFO(rows, " by ", columns);
      CHECK(elements_of(td::contiguous(x)) == elements_of(x));
    }
  }
}

TEST_CASE("short axes: reductions take any axis of any layout") {
  std::mt19937 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    td::set_num_threads(1 + (trial % 3));
    const Shape shape = random_shape(random, trial % 10 == 0 ? 100000 : 5000);
    const Tensor x = scattered(random, shape, trial % 2 == 0 ? td::f32 : td::f64);
    const auto axis = static_cast<int>(random() % shape.size());
    INFO("trial ", trial);
    int64_t inner = 1;
    for (int i = axis + 1; i < shape.size(); ++i) inner *= shape[i];
    const Values elements = elements_of(x);
    Values sums(elements.size() / shape[axis]);
    Values squares = sums;
    Values largest = sums;
    Values places = sums;
    for (int64_t i = 0; i < std::ssize(elements); ++i) {
      const int64_t output = (i / inner / shape[axis] * inner) + (i % inner);
      sums[output] += elements[i];
      squares[output] += elements[i] * elements[i];
      if (elements[i] <= largest[output]) continue;
      largest[output] = elements[i];
      places[output] = static_cast<double>((i / inner) % shape[axis]);
    }
    const auto count = static_cast<double>(shape[axis]);
    Values variances;
    for (size_t i = 0; i < sums.size(); ++i)
      variances.push_back(((squares[i] * count) - (sums[i] * sums[i])) / (count * count));
    CHECK(same(td::sum(x, axis), sums));
    CHECK(same(td::max(x, axis), largest));
    CHECK(same(td::max(td::cast(x, td::f16), axis), largest));
    CHECK(same(td::argmax(x, axis), places));
    CHECK(relative_error(values(td::var(x, axis)), variances) <= 2e-7);
  }
}

TEST_CASE("short axes: an f32 sum is taken in f64, first element first") {
  const Tensor row = td::tensor({1e30F, 1.F, -1e30F, 0x1p24F, 1.F, 1.F});
  const Tensor x = td::stack(Tensors(7, row));
  CHECK(same(td::sum(x, 1), Values(7, 0x1p24 + 2)));
  CHECK(same(td::sum(td::stack(Tensors(7, row), 1), 0), Values(7, 0x1p24 + 2)));
}

TEST_CASE("short axes: a row's softmax does not depend on its neighbours") {
  const Tensor x = td::concat({td::randn({200, 3}), td::full({1, 3}, inf), td::randn({200, 3})});
  const Tensor together = td::softmax(x, -1);
  for (const int64_t row : {0, 169, 170, 199, 201, 400}) {
    CHECK(same(td::softmax(td::slice(x, 0, row, row + 1), -1),
               values(td::slice(together, 0, row, row + 1))));
  }
}
