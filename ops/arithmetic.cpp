#include "tandem/ops/arithmetic.h"

#include "tandem/ops/compare.h"
#include "tandem/ops/internal/elementwise_calls.h"
#include "tandem/ops/math.h"

namespace tandem {
namespace {

using detail::apply_binary;
using detail::builtin_elementwise;
using detail::Needs;
using detail::numeric_shape;

constexpr ReadsByInput reads_the_other{reads_input(1), reads_input(0)};
constexpr Reads both_inputs = reads_input(0) | reads_input(1);

void multiply_gradient(GradientCall& call) {
  call.give(0, [&] { return call.upstream() * call.input(1); });
  call.give(1, [&] { return call.upstream() * call.input(0); });
}

void divide_gradient(GradientCall& call) {
  const Tensor scaled = call.upstream() / call.input(1);
  call.set(0, scaled);
  call.give(1, [&] { return -(scaled * call.output()); });
}

// The masks keep 0 * inf out of the cases whose true derivative is 0: x^0, and 0^y.
void pow_gradient(GradientCall& call) {
  const Tensor& base = call.input(0);
  const Tensor& exponent = call.input(1);
  call.give(0, [&] {
    return call.upstream() * exponent * pow(base, where(exponent == 0, 1, exponent - 1));
  });
  call.give(1, [&] { return call.upstream() * call.output() * log(where(base == 0, 1, base)); });
}

template <Tensor (*Loses)(const Operand&, const Operand&)>
void extremum_gradient(GradientCall& call) {
  const Tensor shared =
      where(call.input(0) == call.input(1), call.upstream() * 0.5, call.upstream());
  call.give(0, [&] { return where(Loses(call.input(0), call.input(1)), 0, shared); });
  call.give(1, [&] { return where(Loses(call.input(1), call.input(0)), 0, shared); });
}

}  // namespace

constinit const Op ops::add =
    builtin_elementwise("add", numeric_shape, reads_nothing, [](GradientCall& call) {
      call.set(0, call.upstream());
      call.set(1, call.upstream());
    });

constinit const Op ops::subtract =
    builtin_elementwise("subtract", numeric_shape, reads_nothing, [](GradientCall& call) {
      call.set(0, call.upstream());
      call.give(1, [&] { return -call.upstream(); });
    });

constinit const Op ops::multiply =
    builtin_elementwise("multiply", numeric_shape, reads_the_other, multiply_gradient);

constinit const Op ops::divide =
    builtin_elementwise("divide", float_elementwise_shape,
                        {reads_input(1), reads_input(1) | reads_output()}, divide_gradient);

constinit const Op ops::pow = builtin_elementwise(
    "pow", float_elementwise_shape, {both_inputs, both_inputs | reads_output()}, pow_gradient);

constinit const Op ops::multiply_add =
    builtin_elementwise("multiply_add", numeric_shape, reads_the_other, [](GradientCall& call) {
      multiply_gradient(call);
      call.set(2, call.upstream());
    });

constinit const Op ops::maximum =
    builtin_elementwise("maximum", detail::same_dtype_shape, {both_inputs, both_inputs},
                        extremum_gradient<tandem::less>);

constinit const Op ops::minimum =
    builtin_elementwise("minimum", detail::same_dtype_shape, {both_inputs, both_inputs},
                        extremum_gradient<tandem::greater>);

constinit const Op ops::negative =
    builtin_elementwise("negative", numeric_shape, reads_nothing,
                        [](GradientCall& call) { call.set(0, -call.upstream()); });

constinit const Op ops::abs = builtin_elementwise(
    "abs", numeric_shape, {reads_input(0)},
    [](GradientCall& call) { call.set(0, call.upstream() * tandem::sign(call.input(0))); });

constinit const Op ops::sign{
    .name = "sign", .shape = numeric_shape, .elementwise = true, .stops_gradient = true};

constinit const Op ops::square = builtin_elementwise(
    "square", numeric_shape, {reads_input(0)},
    [](GradientCall& call) { call.set(0, call.input(0) * (call.upstream() * 2)); });

Tensor add(const Operand& a, const Operand& b) { return apply_binary(ops::add, a, b); }
Tensor subtract(const Operand& a, const Operand& b) { return apply_binary(ops::subtract, a, b); }
Tensor multiply(const Operand& a, const Operand& b) { return apply_binary(ops::multiply, a, b); }
Tensor maximum(const Operand& a, const Operand& b) { return apply_binary(ops::maximum, a, b); }
Tensor minimum(const Operand& a, const Operand& b) { return apply_binary(ops::minimum, a, b); }

Tensor divide(const Operand& a, const Operand& b) {
  return apply_binary(ops::divide, a, b, Needs::floats);
}

Tensor pow(const Operand& base, const Operand& exponent) {
  return apply_binary(ops::pow, base, exponent, Needs::floats);
}

Tensor multiply_add(const Operand& a, const Operand& b, const Operand& c) {
  const DType dtype = detail::result_dtype({&a, &b, &c});
  const auto convert = [&](const Operand& x) {
    return detail::to_tensor(x, dtype, "multiply_add");
  };
  return apply(ops::multiply_add, {convert(a), convert(b), convert(c)});
}

// Selects, where maximum and minimum would give a value on a bound only half its gradient.
Tensor clip(const Tensor& x, const Operand& low, const Operand& high) {
  const Tensor raised = where(x >= low, x, maximum(x, low));
  return where(raised <= high, raised, minimum(raised, high));
}

Tensor negative(const Tensor& x) { return apply(ops::negative, {x}); }
Tensor abs(const Tensor& x) { return apply(ops::abs, {x}); }
Tensor sign(const Tensor& x) { return apply(ops::sign, {x}); }
Tensor square(const Tensor& x) { return apply(ops::square, {x}); }

}  // namespace tandem
