#include "tandem/models/onnx/internal/operator.h"
#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/math.h"
#include "tandem/ops/random.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::onnx_format {
namespace {

Operator unary(std::string_view name, int64_t since, Tensor (*function)(const Tensor&)) {
  return {name, since, "", [function](const Call& c) { return function(c[0]); }};
}

// Any number of inputs, from the left.
template <class Function>
Operator folding(std::string_view name, Function function) {
  return {name, 1, "", [function](const Call& c) {
            Tensor result = c[0];
            for (size_t i = 1; i < c.inputs.size(); ++i) result = function(result, c[i]);
            return result;
          }};
}

// Tandem divides and raises only floats. Through f64, integers are exact up to 2^53.
Tensor exact(const Tensor& x) { return is_float(x.dtype()) ? x : cast(x, f64); }

Tensor quotient(const Tensor& a, const Tensor& b) {
  return is_float(a.dtype()) ? a / b : cast(exact(a) / exact(b), a.dtype());
}

Tensor power(const Call& c) {
  const Tensor base = exact(c[0]);
  return cast(pow(base, cast(c[1], compute_dtype(base.dtype()))), c[0].dtype());
}

Tensor remainder_of(const Call& c) {
  const Tensor a = cast(c[0], f64);
  const Tensor b = cast(c[1], f64);
  const Tensor times = c.flag("fmod") ? sign(a / b) * floor(abs(a / b)) : floor(a / b);
  return cast(where(times == 0, a, a - times * b), c[0].dtype());
}

Tensor clipped(const Call& c) {
  Tensor x = c[0];
  if (c.has(1)) x = maximum(x, c[1]);
  if (const auto* low = c.find<double>("min")) x = maximum(x, *low);
  if (c.has(2)) x = minimum(x, c[2]);
  if (const auto* high = c.find<double>("max")) x = minimum(x, *high);
  return x;
}

Tensor hard_sigmoid(const Tensor& x, double slope, double offset) {
  return minimum(relu(multiply_add(x, slope, offset)), 1);
}

Tensor elu(const Tensor& x, double alpha) {
  return where(x > 0, x, (exp(where(x > 0, 0, x)) - 1) * alpha);
}

Tensor is_infinite(const Call& c) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const auto side = [&](const char* name, double value) {
    return c.flag(name, true) ? c[0] == value : full(c[0].shape(), false, boolean);
  };
  return logical_or(side("detect_negative", -infinity), side("detect_positive", infinity));
}

Outputs dropped_out(const Call& c) {
  const double ratio = c.has(1) ? c[1].item<double>() : 0.5;
  const bool is_on = c.is_training && c.has(2) && c[2].item<bool>() && ratio != 0;
  if (is_on && c.find<int64_t>("seed") != nullptr)
    fail("Tandem cannot repeat the random numbers of its seed; export it without one");
  const Tensor one = broadcast_to(ones({}, c[0].dtype()), c[0].shape());
  const Tensor factor = is_on ? dropout(one, ratio) : one;
  const Tensor y = is_on ? c[0] * factor : c[0];
  if (c.node.outputs.size() == 1) return y;
  return {std::array{y, cast(factor != 0, c.opset < 10 ? c[0].dtype() : boolean)}};
}

}  // namespace

std::vector<Operator> elementwise_operators() {
  return {
      unary("Identity", 1, [](const Tensor& x) { return x; }),
      unary("Abs", 1, abs),
      unary("Neg", 1, negative),
      unary("Sign", 9, sign),
      unary("Floor", 1, floor),
      unary("Ceil", 1, [](const Tensor& x) { return -floor(-x); }),
      unary("Reciprocal", 1, [](const Tensor& x) { return 1 / x; }),
      unary("Sqrt", 1, sqrt),
      unary("Exp", 1, exp),
      unary("Log", 1, log),
      unary("Sin", 7, sin),
      unary("Cos", 7, cos),
      unary("Erf", 9, erf),
      unary("Tanh", 1, tanh),
      unary("Sigmoid", 1, sigmoid),
      unary("Softplus", 1, softplus),
      unary("Mish", 18, [](const Tensor& x) { return x * tanh(softplus(x)); }),
      unary("Relu", 1,
            [](const Tensor& x) { return is_float(x.dtype()) ? relu(x) : maximum(x, 0); }),
      unary("HardSwish", 14, [](const Tensor& x) { return x * hard_sigmoid(x, 1.0 / 6, 0.5); }),
      unary("Not", 1, logical_not),
      unary("IsNaN", 9, isnan),
      folding("Add", add),
      folding("Sum", add),
      folding("Sub", subtract),
      folding("Mul", multiply),
      folding("Div", quotient),
      folding("Max", maximum),
      folding("Min", minimum),
      folding("Equal", equal),
      folding("Less", less),
      folding("LessOrEqual", less_equal),
      folding("Greater", greater),
      folding("GreaterOrEqual", greater_equal),
      folding("And", logical_and),
      folding("Or", logical_or),
      folding("Xor", not_equal),
      {"Pow", 1, "", power},
      {"Mod", 10, "fmod", remainder_of},
      {"Clip", 6, "min max", clipped},
      {"IsInf", 10, "detect_negative detect_positive", is_infinite},
      {"Where", 9, "", [](const Call& c) { return where(c[0], c[1], c[2]); }},
      {"Cast", 6, "to=1|2|6|7|9|10|11|16 saturate",
       [](const Call& c) { return cast(c[0], dtype_for(c.get<int64_t>("to")).value_or(f32)); }},
      {"CastLike", 15, "saturate", [](const Call& c) { return cast(c[0], c[1].dtype()); }},
      {"LeakyRelu", 1, "alpha",
       [](const Call& c) { return leaky_relu(c[0], c.get<double>("alpha", 0.01)); }},
      {"PRelu", 7, "", [](const Call& c) { return where(c[0] > 0, c[0], c[0] * c[1]); }},
      {"Elu", 1, "alpha", [](const Call& c) { return elu(c[0], c.get<double>("alpha", 1)); }},
      {"Selu", 6, "alpha gamma",
       [](const Call& c) {
         return elu(c[0], c.get<double>("alpha", 1.6732632423543772)) *
                c.get<double>("gamma", 1.0507009873554805);
       }},
      {"HardSigmoid", 1, "alpha beta",
       [](const Call& c) {
         return hard_sigmoid(c[0], c.get<double>("alpha", 0.2), c.get<double>("beta", 0.5));
       }},
      {"Gelu", 20, "approximate=none|tanh",
       [](const Call& c) {
         return c.get<std::string>("approximate", "none") == "tanh" ? gelu_tanh(c[0]) : gelu(c[0]);
       }},
      {"Dropout", 7, "ratio seed", dropped_out, 1, 2},
  };
}

}  // namespace tandem::onnx_format
