// Ops that read the same memory under another shape. None copies, but for `reshape` where strides
// cannot express the result. A negative axis counts from the end.
#pragma once

#include <vector>

#include "tandem/runtime/dispatch.h"

namespace tandem {

/// One size may be -1, and takes what is left.
Tensor reshape(const Tensor& x, const Shape& shape);
/// Merges every axis from `first_axis` on.
Tensor flatten(const Tensor& x, int first_axis = 0);
Tensor expand_dims(const Tensor& x, int axis);
Tensor squeeze(const Tensor& x, int axis);

/// Axis i of the result is axis `axes[i]` of `x`.
Tensor transpose(const Tensor& x, const Dims& axes);
/// Reverses the axes.
Tensor transpose(const Tensor& x);
Tensor swapaxes(const Tensor& x, int a, int b);

Tensor broadcast_to(const Tensor& x, const Shape& shape);

/// Python's `x[begin:end:step]` on one axis: negative bounds count from the end, and bounds past
/// an end are clamped. `step` is positive.
Tensor slice(const Tensor& x, int axis, int64_t begin, int64_t end, int64_t step = 1);

/// Cuts `axis` into `parts` equal pieces.
std::vector<Tensor> split(const Tensor& x, int64_t parts, int axis = 0);
/// Cuts `axis` into pieces of these sizes, which add up to its size.
std::vector<Tensor> split_sizes(const Tensor& x, const std::vector<int64_t>& sizes, int axis = 0);

namespace ops {
extern const Op reshape, transpose, broadcast_to, slice;
}  // namespace ops

}  // namespace tandem
