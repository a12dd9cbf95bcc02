// Ops whose positions come from tensors, so one trace serves every position. Indices are integers;
// one out of range throws when the op runs.
#pragma once

#include "tandem/ops/join.h"

namespace tandem {

/// `result[i][j] = x[i][indices[i][j]]` for axis 1, like NumPy's take_along_axis. `indices` has the
/// rank of `x`, and on other axes its size or 1. A negative index counts from the end.
Tensor gather(const Tensor& x, const Tensor& indices, int axis);

/// Picks whole slices: `axis` is replaced by the axes of `indices`.
Tensor take(const Tensor& x, const Tensor& indices, int axis = 0);

/// `x`, with each of `values` added where `gather` would read it. Repeated indices add up.
Tensor scatter_add(const Tensor& x, const Tensor& indices, const Tensor& values, int axis);

/// `length` items of `axis`, from the one-element tensor `begin` on. They must all exist.
Tensor slice_at(const Tensor& x, int axis, const Tensor& begin, int64_t length);

namespace detail {

/// Zeros with `size` items along `axis`, to which piece i is added at every `step`th item from
/// `begins[i]` on. The tape uses it to sum the gradients of a value's slices.
Tensor sum_slices(TensorSpan begins, TensorSpan pieces, int axis, int64_t step, int64_t size);

}  // namespace detail

namespace ops {
extern const Op gather, scatter_add, slice_at, sum_slices;
}  // namespace ops

struct SliceAtAttrs {
  int64_t axis, step, length;
};

}  // namespace tandem
