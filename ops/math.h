// Elementwise functions of floats. An integer or bool input is cast to f32 first.
#pragma once

#include "tandem/runtime/dispatch.h"

namespace tandem {

Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor erf(const Tensor& x);
Tensor floor(const Tensor& x);

namespace ops {
extern const Op sqrt, rsqrt, exp, log, log1p, sin, cos, erf, floor;
}  // namespace ops

}  // namespace tandem
