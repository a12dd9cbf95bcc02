// Ops that depend on the order of the values along one axis.
#pragma once

#include "tandem/runtime/dispatch.h"

namespace tandem {

/// Running sums, from the far end if `reverse`. Integers and bools sum to i64.
Tensor cumsum(const Tensor& x, int axis, bool reverse = false);

struct TopK {
  Tensor values;
  Tensor indices;  ///< i64
};

/// The `k` largest, or smallest, the most extreme first. NaN is above every number, and a tie goes
/// to the lower index.
TopK topk(const Tensor& x, int64_t k, int axis = -1, bool largest = true);

namespace ops {
/// Along the last axis of a row-major input.
extern const Op cumsum, top_indices;
}  // namespace ops

}  // namespace tandem
