// Reductions that norms and losses are built from. They square in f64, so no finite f32 overflows
// on the way.
#pragma once

#include "tandem/ops/reduce.h"

namespace tandem {
namespace detail {

/// `1 / sqrt(var(x) + eps)`, keeping the reduced axes.
Tensor inverse_deviation(const Tensor& x, const Axes& axes, double eps);

/// Of all elements, as a 0-d f64.
Tensor sum_squares(const Tensor& x);

/// `x` less its rounded mean, which counts as a constant. What is left has a mean of its own, small
/// enough to be taken out exactly.
Tensor roughly_centred(const Tensor& x, const Axes& axes);

/// `log_softmax` along the last axis, in the compute dtype. A row with one logit of inf gives its
/// limit, in which that class is certain.
Tensor log_chances(const Tensor& logits);

}  // namespace detail

namespace ops {
extern const Op inverse_deviation, sum_squares;
}  // namespace ops

}  // namespace tandem
