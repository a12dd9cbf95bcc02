// Elementwise arithmetic, with NumPy's broadcasting. docs/tensors.md has the promotion rules.
// Integers wrap on overflow.
#pragma once

#include "tandem/runtime/dispatch.h"
#include "tandem/runtime/scalar.h"

namespace tandem {

Tensor add(const Operand& a, const Operand& b);
Tensor subtract(const Operand& a, const Operand& b);
Tensor multiply(const Operand& a, const Operand& b);
/// Integers divide, and are raised, as f32.
Tensor divide(const Operand& a, const Operand& b);
Tensor pow(const Operand& base, const Operand& exponent);
/// `a * b + c` in one pass. In f32 and f64 it rounds twice, as the two ops would.
Tensor multiply_add(const Operand& a, const Operand& b, const Operand& c);

/// NaN wins. A tie shares the gradient evenly.
Tensor maximum(const Operand& a, const Operand& b);
Tensor minimum(const Operand& a, const Operand& b);
Tensor clip(const Tensor& x, const Operand& low, const Operand& high);

Tensor negative(const Tensor& x);
Tensor abs(const Tensor& x);
Tensor sign(const Tensor& x);
Tensor square(const Tensor& x);

inline Tensor operator+(const Operand& a, const Operand& b) { return add(a, b); }
inline Tensor operator-(const Operand& a, const Operand& b) { return subtract(a, b); }
inline Tensor operator*(const Operand& a, const Operand& b) { return multiply(a, b); }
inline Tensor operator/(const Operand& a, const Operand& b) { return divide(a, b); }
inline Tensor operator-(const Tensor& x) { return negative(x); }

// These rebind the handle; other handles keep the old value.
inline Tensor& operator+=(Tensor& a, const Operand& b) { return a = add(a, b); }
inline Tensor& operator-=(Tensor& a, const Operand& b) { return a = subtract(a, b); }
inline Tensor& operator*=(Tensor& a, const Operand& b) { return a = multiply(a, b); }
inline Tensor& operator/=(Tensor& a, const Operand& b) { return a = divide(a, b); }

namespace ops {
extern const Op add, subtract, multiply, divide, pow, multiply_add, maximum, minimum, negative, abs,
    sign, square;
}  // namespace ops

}  // namespace tandem
