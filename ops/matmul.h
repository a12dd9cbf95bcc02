#pragma once

#include "tandem/runtime/dispatch.h"

namespace tandem {

/// NumPy's matmul: the last two axes multiply, the ones before broadcast, and a vector acts as a
/// row on the left or a column on the right. The dtypes are floats, i32 or i64, and must match
/// unless an Autocast decides.
Tensor matmul(const Tensor& a, const Tensor& b);

/// `x` times the transpose of `weight`, which is [out,in], plus `bias` if it is defined.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

namespace ops {
extern const Op matmul;
}  // namespace ops

}  // namespace tandem
