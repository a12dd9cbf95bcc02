#include "tandem/ops/activation.h"

#include <numbers>

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/bounds.h"
#include "tandem/ops/internal/elementwise_calls.h"
#include "tandem/ops/math.h"

namespace tandem {

using detail::apply_to_floats;
using detail::from_output;

constinit const Op ops::relu = from_output(
    "relu", [](const Tensor& g, const Tensor& y) { return apply(relu_gradient, {g, y}); });

// where(y <= 0, 0, g) in one pass, because every convolution's backward pass runs it.
constinit const Op ops::relu_gradient = detail::builtin_elementwise(
    "relu_gradient", float_elementwise_shape, {reads_input(1)}, [](GradientCall& call) {
      call.give(0, [&] { return apply(relu_gradient, {call.upstream(), call.input(1)}); });
    });

// Inputs: (x, slope) and (g, x, slope). The slope is always a plain number, so it needs no
// gradient.
constinit const Op ops::leaky_relu = detail::builtin_elementwise(
    "leaky_relu", detail::float_numeric_shape, {reads_input(0) | reads_input(1)},
    [](GradientCall& call) {
      call.give(0, [&] {
        return apply(leaky_relu_gradient, {call.upstream(), call.input(0), call.input(1)});
      });
    });

constinit const Op ops::leaky_relu_gradient = detail::builtin_elementwise(
    "leaky_relu_gradient", detail::float_numeric_shape, {reads_input(1) | reads_input(2)},
    [](GradientCall& call) {
      call.give(0, [&] {
        return apply(leaky_relu_gradient, {call.upstream(), call.input(1), call.input(2)});
      });
    });

constinit const Op ops::sigmoid =
    from_output("sigmoid", [](const Tensor& g, const Tensor& y) { return g * (y * (1 - y)); });

constinit const Op ops::tanh = from_output(
    "tanh", [](const Tensor& g, const Tensor& y) { return g * (1 - tandem::square(y)); });

Tensor relu(const Tensor& x) { return apply_to_floats(ops::relu, x); }
Tensor sigmoid(const Tensor& x) { return apply_to_floats(ops::sigmoid, x); }
Tensor tanh(const Tensor& x) { return apply_to_floats(ops::tanh, x); }

Tensor relu6(const Tensor& x) { return detail::capped_at(relu(x), 6, detail::TieGoesTo::bound); }

Tensor leaky_relu(const Tensor& x, double slope) {
  return detail::apply_arithmetic(ops::leaky_relu, x, slope, detail::Needs::floats);
}

Tensor silu(const Tensor& x) {
  const Tensor wide = detail::widened(x);
  return cast(wide * sigmoid(wide), detail::at_least(detail::Needs::floats, x.dtype()));
}

Tensor gelu(const Tensor& x) {
  const Tensor wide = detail::widened(x);
  return cast(wide * multiply_add(erf(wide * (std::numbers::sqrt2 / 2)), 0.5, 0.5),
              detail::at_least(detail::Needs::floats, x.dtype()));
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper.
Tensor gelu_tanh(const Tensor& x) {
  constexpr double slope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const DType dtype = detail::at_least(detail::Needs::floats, x.dtype());
  const Tensor wide = cast(x, compute_dtype(dtype));
  // The sigmoid is flat long before the cap. A square that overflowed would make the gradient NaN.
  const Tensor squared = minimum(square(wide), 1e4);
  return cast(wide * sigmoid(wide * multiply_add(squared, 0.044715 * slope, slope)), dtype);
}

// This form cannot overflow. `leaky_relu` gives |x|, and at 0 takes the same side as `relu`. The
// formula of either side is the whole function, so every derivative is right there too.
Tensor softplus(const Tensor& x) {
  const DType dtype = detail::at_least(detail::Needs::floats, x.dtype());
  const Tensor wide = cast(x, compute_dtype(dtype));
  return cast(relu(wide) + log1p(exp(-leaky_relu(wide, -1))), dtype);
}

}  // namespace tandem
