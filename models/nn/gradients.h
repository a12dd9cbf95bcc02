// What may happen to gradients between the tape and the optimizer. An undefined one is passed over.
#pragma once

#include "tandem/runtime/tensor.h"

namespace tandem::nn {

/// The 2-norm of all their elements together. No step on the way overflows or underflows.
Tensor grad_norm(TensorSpan gradients);

/// Scales them all alike, so that their norm is at most `max_norm`.
TensorList clip_grad_norm(TensorSpan gradients, double max_norm);

/// Holds each element within -limit and limit.
TensorList clip_grad_value(TensorSpan gradients, double limit);

/// Adds `gradients` to `sums`, which starts empty. Sums of 16-bit gradients are f32.
void accumulate(TensorList& sums, TensorSpan gradients);

}  // namespace tandem::nn
