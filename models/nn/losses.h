// Losses, with PyTorch's definitions. Each compares tensors of one shape, and is f32 for 16-bit
// inputs. `cross_entropy` on integer labels is in tandem/ops/softmax.h.
#pragma once

#include "tandem/ops/softmax.h"

namespace tandem {

Tensor mse_loss(const Tensor& output, const Tensor& target, Reduction reduction = Reduction::mean);
Tensor l1_loss(const Tensor& output, const Tensor& target, Reduction reduction = Reduction::mean);

/// Half the squared error up to `delta`, and linear beyond.
Tensor huber_loss(const Tensor& output, const Tensor& target, double delta = 1,
                  Reduction reduction = Reduction::mean);

/// `target` holds probabilities. Logits may be infinite.
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        Reduction reduction = Reduction::mean);

/// Cross-entropy against probabilities along the last axis, such as smoothed or mixed labels.
Tensor soft_cross_entropy(const Tensor& logits, const Tensor& target,
                          Reduction reduction = Reduction::mean);

/// The fraction of rows of `logits` [...,classes] whose largest value is at their label. Rows
/// with `ignored_label` do not count.
Tensor accuracy(const Tensor& logits, const Tensor& labels);

}  // namespace tandem
