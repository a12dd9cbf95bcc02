// What the ops' rules for td::vmap share.
#pragma once

#include "tandem/runtime/internal/batch_call.h"

namespace tandem::detail {

Tensor apply_to(const Op& op, const TensorList& inputs, const Attrs& attrs);

/// `shape` after a first axis of this size.
Shape with_batch(int64_t size, Shape shape);

/// An input with the batch as axis 0, whether or not it varies.
Tensor stacked(const BatchCall& call, size_t input);
/// The same with the batch merged into the input's own first axis.
Tensor merged(const BatchCall& call, size_t input);
/// An input that broadcasts against a stack of results of this rank.
Tensor aligned(const BatchCall& call, size_t input, int rank);

/// For an op that broadcasts its inputs.
Tensor batch_elementwise(const BatchCall& call);
/// For one that works on each row, or each matrix, of row-major inputs of one batch shape.
Tensor batch_rows(const BatchCall& call);
/// For one whose first attribute is an axis, and whose inputs have one rank and any layout.
Tensor batch_along_axis(const BatchCall& call);

}  // namespace tandem::detail
