// Products with a weight that is large enough to be read where it lies.
#include "tandem/tests/support/checks.h"

namespace {

Tensor in_f64(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return td::linear(td::cast(x, td::f64), td::cast(weight, td::f64), td::cast(bias, td::f64));
}

}  // namespace

TEST_CASE("a large weight of any float dtype multiplies f32 rows of any count and layout") {
  td::set_num_threads(2);
  const td::Autocast keeps_f32(td::f32);
  const Tensor bias = td::randn({499});
  for (const td::DType dtype : {td::f32, td::bf16, td::f16}) {
    const Tensor weight = td::slice(td::randn({499, 540}, dtype), 1, 3, 534);
    for (const Tensor& x :
         {td::randn({531}), td::randn({2, 531}), td::randn({3, 1, 531}), td::randn({7, 1, 531}),
          td::randn({8, 531}), td::randn({13, 1, 531}), td::randn({2, 9, 531}),
          td::transpose(td::randn({531, 21})), td::swapaxes(td::randn({3, 2, 531}), 0, 1),
          td::broadcast_to(td::randn({531}), {5, 531}), td::randn({0, 531}),
          td::randn({270, 531})}) {
      INFO(to_string(dtype), " ", to_string(x.spec()));
      const Tensor y = td::linear(x, weight, bias);
      CHECK(y.dtype() == td::f32);
      CHECK(relative_error(y, in_f64(x, weight, bias)) <= 2e-6);
    }
  }
}

TEST_CASE("a few rows take long sums with a large weight") {
  td::set_num_threads(3);
  const Tensor weight = td::randn({130, 2500});
  const Tensor bias = td::randn({130});
  const Tensor x = td::randn({6, 2500});
  CHECK(relative_error(td::linear(x, weight, bias), in_f64(x, weight, bias)) <= 2e-6);
}

TEST_CASE("16-bit rows times a large weight of their dtype are rounded once") {
  for (const td::DType dtype : {td::bf16, td::f16}) {
    const Tensor weight = td::randn({300, 260}, dtype);
    const Tensor bias = td::randn({300}, dtype);
    for (const int64_t rows : {1, 7, 40}) {
      const Tensor x = td::randn({rows, 260}, dtype);
      CHECK(relative_error(td::linear(x, weight, bias), in_f64(x, weight, bias)) <=
            (dtype == td::bf16 ? 0x1p-8 : 0x1p-11));
    }
  }
}

TEST_CASE("a 16-bit weight keeps its infinities and NaN") {
  const td::Autocast keeps_f32(td::f32);
  for (const td::DType dtype : {td::bf16, td::f16}) {
    const Tensor column = td::tensor(std::vector{inf, -inf, not_a_number, 0x1p-20F}, {4, 1});
    const Tensor weight = td::cast(td::pad(column, {{0, 252}, {5, 250}}), dtype);
    for (const int64_t rows : {1, 3}) {
      const Tensor y = td::linear(td::ones({rows, 256}), weight);
      CHECK(same(td::slice(td::slice(y, 0, 0, 1), 1, 0, 5), {inf, -inf, not_a_number, 0x1p-20, 0}));
    }
  }
}

TEST_CASE("a product with a large weight takes an epilogue, and holds no second copy") {
  td::set_num_threads(2);
  for (const td::DType dtype : {td::f32, td::bf16}) {
    const Variable weight(td::randn({1024, 1024}, dtype) / 32);
    const Tensor bias = td::randn({1024});
    const auto layers = [&](const Tensor& x) {
      const td::Autocast keeps_f32(td::f32);
      const Tensor hidden = td::gelu(td::linear(x, weight, bias));
      return td::relu(td::linear(hidden, weight) + td::sin(x));
    };
    for (const int64_t rows : {1, 3, 13}) {
      const Tensor x = td::randn({rows, 1024});
      const size_t before = td::memory_stats().in_use_bytes;
      const auto traced = td::trace(layers);
      CHECK(relative_error(traced(x), layers(x)) <= 1e-6);
      CHECK(td::memory_stats().in_use_bytes < before + (1U << 20U));
    }
  }
}
