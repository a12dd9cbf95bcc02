// Elementwise functions of floats. An integer or bool input is cast to f32 first. Results are
// within 4 units of the last place, and special values are as in C.
#pragma once

#include "tandem/runtime/dispatch.h"
#include "tandem/runtime/scalar.h"

namespace tandem {

Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor exp(const Tensor& x);
/// `exp(x) - 1`, accurate near 0.
Tensor expm1(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor tan(const Tensor& x);
/// The angle of the point (x, y), in [-pi, pi]. Its gradients are 0 at the origin.
Tensor atan2(const Operand& y, const Operand& x);
Tensor erf(const Tensor& x);
Tensor floor(const Tensor& x);

namespace ops {
extern const Op exp;
}  // namespace ops

}  // namespace tandem
