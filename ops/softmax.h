#pragma once

#include "tandem/runtime/dispatch.h"

namespace tandem {

Tensor softmax(const Tensor& x, int axis = -1);
Tensor log_softmax(const Tensor& x, int axis = -1);

enum class Reduction : uint8_t { mean, sum, none };

/// The label that marks padding, as in PyTorch. Losses and metrics leave its rows out.
inline constexpr int64_t ignored_label = -100;

/// The negative log-likelihood of integer `labels` [...] under `logits` [...,classes]. The loss of
/// `ignored_label` is 0, and a mean is over the other rows: with none, it is NaN and its gradient
/// 0. Any other label outside 0 to classes - 1 throws. One logit of inf makes its class certain.
/// For 16-bit logits the loss is f32.
Tensor cross_entropy(const Tensor& logits, const Tensor& labels,
                     Reduction reduction = Reduction::mean);

namespace ops {
/// Along the last axis of a row-major input.
extern const Op softmax, log_softmax;
}  // namespace ops

}  // namespace tandem
