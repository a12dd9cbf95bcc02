// Ops that build one tensor from several. The result keeps its inputs' memory order.
#pragma once

#include <utility>
#include <vector>

#include "tandem/runtime/dispatch.h"
#include "tandem/runtime/scalar.h"

namespace tandem {

/// Joins along an existing axis. Dtypes are promoted.
Tensor concat(TensorSpan tensors, int axis = 0);
/// Joins tensors of one shape along a new axis.
Tensor stack(TensorSpan tensors, int axis = 0);

/// Adds `value` before and after each axis. `widths` has one pair per axis.
Tensor pad(const Tensor& x, const std::vector<std::pair<int64_t, int64_t>>& widths,
           Scalar value = 0);

namespace ops {
extern const Op concat;
}  // namespace ops

}  // namespace tandem
