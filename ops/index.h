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

/// `labels` with a last axis of `classes` zeros, and a one at each label.
Tensor one_hot(const Tensor& labels, int64_t classes, DType dtype = f32);

/// The rows of `table` that `ids` name. Unlike in `take`, a negative one is an error.
Tensor embedding(const Tensor& ids, const Tensor& table);

namespace ops {
extern const Op check_indices;
/// These take only indices and offsets that have been checked.
extern const Op gather, scatter_add, slice_at, sum_slices;
}  // namespace ops

}  // namespace tandem
