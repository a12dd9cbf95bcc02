// Normalisation. For a 16-bit input, the arithmetic and the statistics are f32. Batch norm works
// over every axis but 1, with weights and statistics of one value per channel.
#pragma once

#include "tandem/runtime/dispatch.h"

namespace tandem {

/// `(x - mean) / sqrt(variance + eps) * weight + bias`, with given statistics.
Tensor batch_norm(const Tensor& x, const Tensor& mean, const Tensor& variance, const Tensor& weight,
                  const Tensor& bias, double eps = 1e-5);

struct BatchNormResult {
  Tensor output;
  Tensor mean;
  Tensor variance;  ///< Biased: the one that was used to normalise.
};

/// The same with the batch's own statistics, which the gradient accounts for.
BatchNormResult batch_norm_training(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                    double eps = 1e-5);

/// Normalises over the last axes of `x`, whose sizes `weight` has. `bias` may be undefined.
Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                  double eps = 1e-5);

/// `x / sqrt(mean(x^2) + eps) * weight`, over the last axes of `x`, whose sizes `weight` has.
Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps = 1e-6);

namespace ops {
extern const Op batch_norm_training;
/// (x, centre, scale, shift) -> `(x - centre) * scale + shift`, elementwise, in the dtype of x. The
/// other three have its compute dtype.
extern const Op normalise;
/// x -> each channel's mean, its biased variance, what rounding added to that mean, and
/// `1 / sqrt(variance + eps)`, which is right even where the variance overflows.
extern const Op channel_moments;
/// (g, x, centre) -> the sums of g and of g * (x - centre) in each channel.
extern const Op channel_sums;
}  // namespace ops

}  // namespace tandem
