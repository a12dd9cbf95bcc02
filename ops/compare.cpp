#include "tandem/ops/compare.h"

#include <limits>

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/elementwise_calls.h"

namespace tandem {
namespace {

using detail::apply_binary;

constexpr Op comparison(const char* name) {
  return {.name = name,
          .shape =
              [](const Signature& call) {
                detail::require_same_dtype(call.op.name, call.inputs[0], call.inputs[1]);
                return std::vector{elementwise_spec(call, boolean)};
              },
          .elementwise = true};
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

constinit const Op ops::equal = comparison("equal");
constinit const Op ops::not_equal = comparison("not_equal");
constinit const Op ops::less = comparison("less");
constinit const Op ops::less_equal = comparison("less_equal");
constinit const Op ops::where = detail::builtin_elementwise(
    "where", where_shape, {0, reads_input(0), reads_input(0)}, where_gradient);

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

}  // namespace tandem
