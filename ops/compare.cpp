#include "tandem/ops/compare.h"

#include <limits>

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/formula.h"

namespace tandem {
namespace {

using detail::apply_binary;

std::vector<Spec> comparison_shape(const Signature& call) {
  detail::require_same_dtype(call.op.name, call.inputs[0], call.inputs[1]);
  return {elementwise_spec(call, boolean)};
}

constexpr Op comparison(const char* name, auto compare, const char* expression) {
  return formulas::elementwise<2, formulas::Takes::numbers>(name, compare, {},
                                                            {expression, comparison_shape});
}

// Compilers vectorise bytes but not bools.
template <class Bits>
void select(const void* const* inputs, void* output, int64_t count) {
  const auto* condition = static_cast<const uint8_t*>(inputs[0]);
  const auto* if_true = static_cast<const Bits*>(inputs[1]);
  const auto* if_false = static_cast<const Bits*>(inputs[2]);
  for (int64_t i = 0; i < count; ++i) {
    const Bits yes = if_true[i];
    const Bits no = if_false[i];
    static_cast<Bits*>(output)[i] = condition[i] != 0 ? yes : no;
  }
}

Routine selection(DType input, DType /*output*/) {
  if (size_of(input) == 1) return select<uint8_t>;
  return size_of(input) == 4 ? select<uint32_t> : select<uint64_t>;
}

std::vector<Spec> where_shape(const Signature& call) {
  if (call.inputs[0].dtype() != boolean) {
    fail("where: the condition is {}, but must be bool; compare it, as in x > 0", call.inputs[0]);
  }
  detail::require_same_dtype("where", call.inputs[1], call.inputs[2]);
  return {elementwise_spec(call, call.inputs[1].dtype())};
}

void where_gradient(GradientCall& call) {
  call.give(1, [&] { return where(call.input(0), call.upstream(), 0); });
  call.give(2, [&] { return where(call.input(0), 0, call.upstream()); });
}

}  // namespace

constinit const Op ops::equal = comparison("equal", std::equal_to(), "a == b");
constinit const Op ops::not_equal = comparison("not_equal", std::not_equal_to(), "a != b");
constinit const Op ops::less = comparison("less", std::less(), "a < b");
constinit const Op ops::less_equal = comparison("less_equal", std::less_equal(), "a <= b");
constinit const Op ops::where{.name = "where",
                              .shape = where_shape,
                              .elementwise = true,
                              .gradient = where_gradient,
                              .reads = {0, reads_input(0), reads_input(0)},
                              .routine = selection,
                              .expression = "a ? b : c",
                              .sample = {"mask vector vector"}};

Tensor equal(const Operand& a, const Operand& b) { return apply_binary(ops::equal, a, b); }
Tensor not_equal(const Operand& a, const Operand& b) { return apply_binary(ops::not_equal, a, b); }
Tensor less(const Operand& a, const Operand& b) { return apply_binary(ops::less, a, b); }
Tensor less_equal(const Operand& a, const Operand& b) {
  return apply_binary(ops::less_equal, a, b);
}

Tensor logical_and(const Tensor& a, const Tensor& b) {
  return minimum(cast(a, boolean), cast(b, boolean));
}

Tensor logical_or(const Tensor& a, const Tensor& b) {
  return maximum(cast(a, boolean), cast(b, boolean));
}

Tensor logical_not(const Tensor& x) { return equal(x, false); }

Tensor isnan(const Tensor& x) { return not_equal(x, x); }

Tensor isfinite(const Tensor& x) {
  if (!is_float(x.dtype())) return equal(x, x);
  return abs(x) < std::numeric_limits<double>::infinity();
}

Tensor where(const Tensor& condition, const Operand& if_true, const Operand& if_false) {
  const DType dtype = detail::result_dtype({&if_true, &if_false});
  return apply(ops::where, {condition, detail::to_tensor(if_true, dtype, "where"),
                            detail::to_tensor(if_false, dtype, "where")});
}

OpList families::comparisons() {
  return {&ops::equal, &ops::not_equal, &ops::less, &ops::less_equal, &ops::where};
}

}  // namespace tandem
