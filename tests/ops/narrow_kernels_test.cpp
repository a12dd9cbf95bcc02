// Kernels that read and write 16 bits give what their f32 forms give, rounded once.
#include <bit>
#include <cmath>
#include <numeric>

#include "tandem/tests/support/checks.h"

namespace {

Tensor every_value(td::DType dtype) {
  std::vector<uint16_t> bits(1 << 16);
  std::iota(bits.begin(), bits.end(), 0);
  return td::tensor(bits.data(), bits.size(), dtype, {1 << 16});
}

// The sign of a zero counts, but not which NaN it is.
bool has_same_bits(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && std::ranges::equal(values(a), values(b), [](double x, double y) {
           return std::bit_cast<uint64_t>(x) == std::bit_cast<uint64_t>(y) ||
                  (std::isnan(x) && std::isnan(y));
         });
}

}  // namespace

TEST_CASE("fused 16-bit code rounds as eager does, for every value") {
  // Adding half a unit to the second would carry into its sign.
  const std::array numbers{1.5F, std::bit_cast<float>(0x7fffffffU), 0x1.01p0F, 0x1.03p-3F, 3e38F};
  for (const td::DType dtype : {td::bf16, td::f16}) {
    const Tensor all = every_value(dtype);
    for (const float number : numbers) {
      INFO(to_string(dtype), " and ", number);
      const auto results = [&](const Tensor& x, const Tensor& y, const Tensor& wide) {
        return Tensors{td::abs((td::relu((x * number) + 0.25F) * x) - 0.5F) + y,
                       td::floor(td::maximum(-x, y)) * td::sign(y),
                       td::where(x < y, x / y, td::sqrt(x)) - y,
                       td::leaky_relu(td::tanh(x), number) * td::exp(y),
                       td::log(td::sin(x)) + td::sigmoid(y),
                       td::cast(wide * number, dtype) + y};
      };
      // The short one is a loop nest, with a tail.
      for (const int64_t step : {1, 61}) {
        const Tensor x = td::contiguous(td::slice(all, 0, 0, 1 << 16, step));
        const Tensor y = td::cast(td::randn(x.shape()), dtype);
        const Tensor wide = td::cast(x, td::f32);
        CHECK(
            std::ranges::equal(td::trace(results)(x, y, wide), results(x, y, wide), has_same_bits));
      }
    }
  }
}

TEST_CASE("16-bit pools, norms and their gradients are those of f32, rounded once") {
  using Function = std::function<Tensor(const Tensor&)>;
  const auto norm = [](const Tensor& x) {
    return td::batch_norm_training(x, td::ones({x.size(1)}), td::ones({x.size(1)})).output;
  };
  std::vector<Function> functions{norm};
  for (const auto& [size, stride, padding] :
       {std::array{3, 2, 1}, {3, 1, 1}, {2, 2, 0}, {2, 5, 0}, {9, 1, 2}}) {
    const td::PoolOptions options{stride, padding};
    const td::Size2d window = size;
    functions.emplace_back([=](const Tensor& x) { return td::max_pool2d(x, window, options); });
    functions.emplace_back([=](const Tensor& x) { return td::avg_pool2d(x, window, options); });
  }
  for (const td::DType dtype : {td::bf16, td::f16}) {
    for (const Shape& shape : {Shape{3, 3, 8, 11}, Shape{2, 83, 17, 12}}) {
      const Tensor x = td::cast(td::randn(shape), dtype);
      for (size_t i = 0; i < functions.size(); ++i) {
        INFO(to_string(dtype), " ", shape, " function ", i);
        const Tensor upstream = td::cast(td::randn(functions[i](x).shape()), dtype);
        const auto results = [&](const Tensor& input) {
          td::Tape tape;
          tape.watch(input);
          const Tensor y = functions[i](input);
          const Tensor gradient = tape.gradient(td::sum(y * upstream), input);
          return Tensors{td::cast(y, dtype), td::cast(gradient, dtype)};
        };
        CHECK(std::ranges::equal(results(x), results(td::cast(x, td::f32)), has_same_bits));
      }
    }
  }
}
