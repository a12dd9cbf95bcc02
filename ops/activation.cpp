#include "tandem/ops/activation.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/bounds.h"
#include "tandem/ops/internal/exponential.h"
#include "tandem/ops/internal/formula.h"
#include "tandem/ops/math.h"

namespace tandem {

using namespace formulas;
using detail::apply_to_floats;
using Kind = detail::Traits::Kind;

// One pass, because every convolution's backward pass runs it.
constexpr Op relu_gradient_op = elementwise<2>(
    "relu_gradient", [](auto g, auto y) { return where(y <= 0, 0, g); },
    {{reads_input(1)},
     [](GradientCall& call) {
       call.give(0, [&] { return apply(relu_gradient_op, {call.upstream(), call.input(1)}); });
     }},
    {.shape = float_elementwise_shape, .kind = Kind::gate});

constexpr auto rectified = []<class V>(V x) { return maximum(V(0), x); };
constinit const Op ops::relu = elementwise<1>(
    "relu", rectified,
    from_output([](const Tensor& g, const Tensor& y) { return apply(relu_gradient_op, {g, y}); }),
    {.kind = Kind::rectifier});
Tensor relu(const Tensor& x) { return apply_to_floats(ops::relu, x); }

Tensor relu6(const Tensor& x) { return detail::lowered_to(relu(x), 6, detail::TieGoesTo::bound); }

// In these two, the slope is always a plain number, so it needs no gradient.
constexpr Op leaky_relu_gradient_op = elementwise<3>(
    "leaky_relu_gradient", [](auto g, auto x, auto slope) { return where(x <= 0, g * slope, g); },
    {{reads_input(1) | reads_input(2)}, [](GradientCall& call) {
       call.give(0, [&] {
         return apply(leaky_relu_gradient_op, {call.upstream(), call.input(1), call.input(2)});
       });
     }});

constexpr auto leaked = [](auto x, auto slope) { return where(x <= 0, x * slope, x); };
constinit const Op ops::leaky_relu = elementwise<2>(
    "leaky_relu", leaked, {{reads_input(0) | reads_input(1)}, [](GradientCall& call) {
                             call.give(0, [&] {
                               return apply(leaky_relu_gradient_op,
                                            {call.upstream(), call.input(0), call.input(1)});
                             });
                           }});
Tensor leaky_relu(const Tensor& x, double slope) {
  return detail::apply_arithmetic(ops::leaky_relu, x, slope, detail::Needs::floats);
}

// 1 / (1 + e^-x), with both sides scaled down so that e^-x is finite wherever the result is not 0.
constexpr Op sigmoid_op =
    elementwise<1>("sigmoid", Approximation{[]<class V>(V x) {
                     constexpr double one = 0x1p-64;
                     auto [n, excess] = split_exp(-between(x, is_f32<V> ? -105 : -746, 40));
                     const V scale = power_of_two(n - 64);
                     return one / fma(excess, scale, scale + one);
                   }},
                   from_output([](const Tensor& g, const Tensor& y) { return g * (y * (1 - y)); }));
Tensor sigmoid(const Tensor& x) { return apply_to_floats(sigmoid_op, x); }

constexpr Op tanh_op = elementwise<1>(
    "tanh", Approximation{[]<class V>(V x) {
      // Few steps wait for each other, since a recurrence waits for them all.
      const V size = at_most(abs(x), 20);
      auto [n, excess] = split_exp(size * 2, rounded_product(size, 2 * std::numbers::log2e));
      const V scale = power_of_two(n);
      return copy_sign(fma(scale, excess, scale - 1), x) / fma(scale, excess, scale + 1);
    }},
    from_output([](const Tensor& g, const Tensor& y) { return g * (1 - square(y)); }));
Tensor tanh(const Tensor& x) { return apply_to_floats(tanh_op, x); }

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
  // The sigmoid is flat long before the bound. A square that overflowed would make the gradient
  // NaN.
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

OpList families::activations() {
  return {&ops::relu,  &relu_gradient_op, &ops::leaky_relu, &leaky_relu_gradient_op,
          &sigmoid_op, &tanh_op};
}

}  // namespace tandem
