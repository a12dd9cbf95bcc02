#include "tandem/ops/math.h"

#include <numbers>

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/elementwise_calls.h"

namespace tandem {

using detail::apply_to_floats;
using detail::from_input;
using detail::from_output;

constinit const Op ops::sqrt =
    from_output("sqrt", [](const Tensor& g, const Tensor& y) { return g / (y * 2); });

constinit const Op ops::rsqrt = from_output(
    "rsqrt", [](const Tensor& g, const Tensor& y) { return g * (y * tandem::square(y) * -0.5); });

constinit const Op ops::exp =
    from_output("exp", [](const Tensor& g, const Tensor& y) { return g * y; });

constinit const Op ops::log =
    from_input("log", [](const Tensor& g, const Tensor& x) { return g / x; });

constinit const Op ops::log1p =
    from_input("log1p", [](const Tensor& g, const Tensor& x) { return g / (x + 1); });

constinit const Op ops::sin =
    from_input("sin", [](const Tensor& g, const Tensor& x) { return g * tandem::cos(x); });

constinit const Op ops::cos =
    from_input("cos", [](const Tensor& g, const Tensor& x) { return -(g * tandem::sin(x)); });

constinit const Op ops::erf = from_input("erf", [](const Tensor& g, const Tensor& x) {
  return g * (tandem::exp(-tandem::square(x)) * (2 * std::numbers::inv_sqrtpi));
});

constinit const Op ops::floor{
    .name = "floor", .shape = float_elementwise_shape, .elementwise = true, .stops_gradient = true};

Tensor sqrt(const Tensor& x) { return apply_to_floats(ops::sqrt, x); }
Tensor rsqrt(const Tensor& x) { return apply_to_floats(ops::rsqrt, x); }
Tensor exp(const Tensor& x) { return apply_to_floats(ops::exp, x); }
Tensor log(const Tensor& x) { return apply_to_floats(ops::log, x); }
Tensor log1p(const Tensor& x) { return apply_to_floats(ops::log1p, x); }
Tensor sin(const Tensor& x) { return apply_to_floats(ops::sin, x); }
Tensor cos(const Tensor& x) { return apply_to_floats(ops::cos, x); }
Tensor erf(const Tensor& x) { return apply_to_floats(ops::erf, x); }
Tensor floor(const Tensor& x) { return apply_to_floats(ops::floor, x); }

}  // namespace tandem
