#include "tandem/ops/arithmetic.h"

#include <cmath>

#include "tandem/ops/compare.h"
#include "tandem/ops/internal/bounds.h"
#include "tandem/ops/internal/elementwise_calls.h"
#include "tandem/ops/math.h"

namespace tandem {
namespace {

using detail::apply_arithmetic;
using detail::apply_binary;
using detail::builtin_elementwise;
using detail::float_numeric_shape;
using detail::Needs;
using detail::numeric_shape;
using detail::TieGoesTo;

constexpr ReadsByInput reads_the_other{reads_input(1), reads_input(0)};
constexpr Reads both_inputs = reads_input(0) | reads_input(1);

// The rules hand a saved input straight to an op, as it may be an f32 number beside 16-bit tensors.
void multiply_gradient(GradientCall& call) {
  call.give(0, [&] { return apply(ops::multiply, {call.upstream(), call.input(1)}); });
  call.give(1, [&] { return apply(ops::multiply, {call.upstream(), call.input(0)}); });
}

void divide_gradient(GradientCall& call) {
  const Tensor scaled = apply(ops::divide, {call.upstream(), call.input(1)});
  call.set(0, scaled);
  call.give(1, [&] { return -(scaled * call.output()); });
}

void fmod_gradient(GradientCall& call) {
  call.set(0, call.upstream());
  call.give(1, [&] {
    return -(call.upstream() * apply(ops::truncate_divide, {call.input(0), call.input(1)}));
  });
}

// `power * log(base)`, but 0 where the base is 0 and the power finite: 0^y is flat. Where the power
// is infinite, it is -inf.
Tensor times_log(const Tensor& power, const Tensor& base) {
  const Tensor logs = log(where(base == 0, power < HUGE_VAL, detail::widened(base)));
  return cast(power * logs, power.dtype());
}

void pow_gradient(GradientCall& call) {
  const Tensor& base = call.input(0);
  call.give(0, [&] { return call.upstream() * apply(ops::pow_slope, {base, call.input(1)}); });
  call.give(1, [&] { return call.upstream() * times_log(call.output(), base); });
}

void pow_slope_gradient(GradientCall& call) {
  const Tensor base = detail::widened(call.input(0));
  const Tensor exponent = detail::widened(call.input(1));
  const Tensor lower = exponent - 1;
  const auto finish = [&](const Tensor& slope) {
    return cast(call.upstream() * slope, call.upstream().dtype());
  };
  call.give(0, [&] {
    return finish(exponent * apply(ops::pow_slope, {where(exponent == 0, 1, base), lower}));
  });
  call.give(1, [&] {
    const Tensor power = pow(base, lower);
    return finish(multiply_add(times_log(power, base), exponent, power));
  });
}

// With no attribute, a tie shares the gradient.
template <bool Largest>
void extremum_gradient(GradientCall& call) {
  const Tensor& g = call.upstream();
  const Tensor& first = call.input(Largest ? 0 : 1);
  const Tensor& second = call.input(Largest ? 1 : 0);
  if (const Attrs attrs = call.attrs(); !attrs.words().empty()) {
    const Tensor is_bound =
        attrs.as<TieGoesTo>() == TieGoesTo::bound ? first <= second : first < second;
    call.give(0, [&] { return where(is_bound, 0, g); });
    call.give(1, [&] { return where(is_bound, g, 0); });
    return;
  }
  const Tensor shared = where(first == second, g * 0.5, g);
  call.give(0, [&] { return where(first < second, 0, shared); });
  call.give(1, [&] { return where(second < first, 0, shared); });
}

template <bool Largest>
constexpr Op extremum(const char* name) {
  Op op = builtin_elementwise(name, detail::same_dtype_shape, {both_inputs, both_inputs},
                              extremum_gradient<Largest>);
  op.attribute_names = "tie_goes_to_bound";
  return op;
}

const Attrs& attrs_of(TieGoesTo tie) {
  static const std::array both{Attrs::of(TieGoesTo::value), Attrs::of(TieGoesTo::bound)};
  return both[static_cast<size_t>(tie)];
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
    builtin_elementwise("divide", float_numeric_shape,
                        {reads_input(1), reads_input(1) | reads_output()}, divide_gradient);

constinit const Op ops::pow = builtin_elementwise(
    "pow", float_numeric_shape, {both_inputs, both_inputs | reads_output()}, pow_gradient);

// An op of its own, so that it is 0 for an exponent of 0 and still has its true derivatives there.
constinit const Op ops::pow_slope = builtin_elementwise(
    "pow_slope", float_numeric_shape, {both_inputs, both_inputs}, pow_slope_gradient);

constinit const Op ops::truncate_divide{
    .name = "truncate_divide", .shape = numeric_shape, .elementwise = true, .stops_gradient = true};

constinit const Op ops::fmod =
    builtin_elementwise("fmod", numeric_shape, {0, both_inputs}, fmod_gradient);

constinit const Op ops::multiply_add =
    builtin_elementwise("multiply_add", numeric_shape, reads_the_other, [](GradientCall& call) {
      multiply_gradient(call);
      call.set(2, call.upstream());
    });

constinit const Op ops::maximum = extremum<true>("maximum");
constinit const Op ops::minimum = extremum<false>("minimum");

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

Tensor add(const Operand& a, const Operand& b) { return apply_arithmetic(ops::add, a, b); }
Tensor subtract(const Operand& a, const Operand& b) {
  return apply_arithmetic(ops::subtract, a, b);
}
Tensor multiply(const Operand& a, const Operand& b) {
  return apply_arithmetic(ops::multiply, a, b);
}
Tensor maximum(const Operand& a, const Operand& b) { return apply_binary(ops::maximum, a, b); }
Tensor minimum(const Operand& a, const Operand& b) { return apply_binary(ops::minimum, a, b); }

Tensor divide(const Operand& a, const Operand& b) {
  return apply_arithmetic(ops::divide, a, b, Needs::floats);
}

Tensor pow(const Operand& base, const Operand& exponent) {
  return apply_arithmetic(ops::pow, base, exponent, Needs::floats);
}

Tensor truncate_divide(const Operand& a, const Operand& b) {
  return apply_arithmetic(ops::truncate_divide, a, b);
}

Tensor fmod(const Operand& a, const Operand& b) { return apply_arithmetic(ops::fmod, a, b); }

Tensor multiply_add(const Operand& a, const Operand& b, const Operand& c) {
  const DType dtype = detail::result_dtype({&a, &b, &c});
  const auto convert = [&](const Operand& x) {
    return detail::to_operand(x, dtype, detail::Numbers::in_f32, ops::multiply_add);
  };
  return apply(ops::multiply_add, {convert(a), convert(b), convert(c)});
}

Tensor detail::raised_to(const Tensor& x, const Operand& low, TieGoesTo tie) {
  return apply_binary(ops::maximum, x, low, Needs::any_dtype, attrs_of(tie));
}

Tensor detail::capped_at(const Tensor& x, const Operand& high, TieGoesTo tie) {
  return apply_binary(ops::minimum, x, high, Needs::any_dtype, attrs_of(tie));
}

Tensor clip(const Tensor& x, const Operand& low, const Operand& high) {
  return detail::capped_at(detail::raised_to(x, low, TieGoesTo::value), high, TieGoesTo::value);
}

Tensor negative(const Tensor& x) { return apply(ops::negative, {x}); }
Tensor abs(const Tensor& x) { return apply(ops::abs, {x}); }
Tensor sign(const Tensor& x) { return apply(ops::sign, {x}); }
Tensor square(const Tensor& x) { return apply(ops::square, {x}); }

}  // namespace tandem
