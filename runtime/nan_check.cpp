#include "tandem/runtime/nan_check.h"

#include <cmath>

#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/eager.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

using detail::context;

bool holds(const Tensor& tensor, bool (*test)(double)) {
  return is_float(tensor.dtype()) && std::ranges::any_of(tensor.to_vector<double>(), test);
}

bool has_nan(const Tensor& tensor) {
  return holds(tensor, [](double value) { return std::isnan(value); });
}

std::string described(const Tensor& input) {
  if (has_nan(input)) return fmt::format("{} with NaN", input.spec());
  const bool has_infinity = holds(input, [](double value) { return std::isinf(value); });
  return fmt::format("{}{}", input.spec(), has_infinity ? " with infinity" : "");
}

}  // namespace

NanCheck::NanCheck()
    : path_(context.scope, context.scope != nullptr ? context.scope : &own_path_),
      checks_nans_(context.checks_nans, true) {
  if (is_tracing()) fail("NanCheck: a trace has no values; open it around the call");
}

void detail::require_no_nan(const Op& op, Inputs inputs, std::span<const Tensor> outputs) {
  if (op.shape == nullptr || is_tracing()) return;
  const Override unchecked(context.checks_nans, false);  // Reading a tensor runs ops too.
  if (std::ranges::none_of(outputs, has_nan)) return;
  std::string operands;
  for (const TensorRef input : inputs)
    operands += (operands.empty() ? "" : ", ") + described(*input);
  fail("{}{}{} is the first op to give a NaN, from {}", op.name,
       context.scope->empty() ? "" : " in ", *context.scope, operands);
}

}  // namespace tandem
