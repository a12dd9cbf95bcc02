// Comparisons and logic. All broadcast, and all but `where` give bool.
#pragma once

#include "tandem/runtime/dispatch.h"
#include "tandem/runtime/scalar.h"

namespace tandem {

Tensor equal(const Operand& a, const Operand& b);
Tensor not_equal(const Operand& a, const Operand& b);
Tensor less(const Operand& a, const Operand& b);
Tensor less_equal(const Operand& a, const Operand& b);
inline Tensor greater(const Operand& a, const Operand& b) { return less(b, a); }
inline Tensor greater_equal(const Operand& a, const Operand& b) { return less_equal(b, a); }

Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);
Tensor logical_not(const Tensor& x);
Tensor isnan(const Tensor& x);
Tensor isfinite(const Tensor& x);

/// Both branches are computed and differentiated, so a NaN gradient in the one not taken still
/// reaches its input. To avoid that, mask the input instead: `sqrt(where(x > 0, x, 1))`.
Tensor where(const Tensor& condition, const Operand& if_true, const Operand& if_false);

inline Tensor operator==(const Operand& a, const Operand& b) { return equal(a, b); }
inline Tensor operator!=(const Operand& a, const Operand& b) { return not_equal(a, b); }
inline Tensor operator<(const Operand& a, const Operand& b) { return less(a, b); }
inline Tensor operator<=(const Operand& a, const Operand& b) { return less_equal(a, b); }
inline Tensor operator>(const Operand& a, const Operand& b) { return greater(a, b); }
inline Tensor operator>=(const Operand& a, const Operand& b) { return greater_equal(a, b); }

}  // namespace tandem
