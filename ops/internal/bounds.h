// `maximum` and `minimum` against a bound. On the bound, where those two share the gradient, these
// give all of it to one side.
#pragma once

#include "tandem/runtime/scalar.h"

namespace tandem::detail {

// NOLINTNEXTLINE(performance-enum-size): an attribute word
enum class TieGoesTo : int64_t { value, bound };

Tensor raised_to(const Tensor& x, const Operand& low, TieGoesTo tie);
Tensor lowered_to(const Tensor& x, const Operand& high, TieGoesTo tie);

}  // namespace tandem::detail
