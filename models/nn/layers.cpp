#include "tandem/models/nn/layers.h"

#include <cmath>

#include "tandem/models/nn/internal/running_statistics.h"
#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/norm.h"
#include "tandem/ops/random.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"

namespace tandem::nn {
namespace {

std::optional<Variable> bias_for(const Variable& weight, bool wanted) {
  if (!wanted) return std::nullopt;
  const int64_t outputs = weight.shape()[0];
  const int64_t fan_in =
      std::max<int64_t>(weight.spec().numel() / std::max<int64_t>(outputs, 1), 1);
  return Variable(
      init::uniform({outputs}, 1 / std::sqrt(static_cast<double>(fan_in)), weight.dtype()));
}

Tensor value_if_any(const std::optional<Variable>& variable) {
  return variable ? variable->value() : Tensor();
}

Shape filter_shape(int64_t in_channels, int64_t out_channels, Size2d size, int64_t groups) {
  if (groups < 1 || in_channels % groups != 0 || out_channels % groups != 0) {
    fail("Conv2d: {} groups do not suit {} input and {} output channels; groups must divide both",
         groups, in_channels, out_channels);
  }
  return {out_channels, in_channels / groups, size.height, size.width};
}

}  // namespace

Linear::Linear(int64_t in_features, int64_t out_features, const LinearOptions& options)
    : MatrixLayer(options.init({out_features, in_features}, options.dtype)),
      bias(bias_for(weight, options.bias)) {}

void Linear::members(Members& m) {
  m.matrix(*this);
  m("bias", bias);
}

Tensor Linear::forward(const Tensor& x) const { return product(x, value_if_any(bias)); }

Conv2d::Conv2d(int64_t in_channels, int64_t out_channels, Size2d kernel_size,
               const Conv2dOptions& options)
    : weight(options.init(filter_shape(in_channels, out_channels, kernel_size, options.groups),
                          options.dtype)),
      bias(bias_for(weight, options.bias)),
      options{options.stride, options.padding, options.dilation, options.groups},
      same_padding(options.same_padding) {}

void Conv2d::members(Members& m) {
  m("weight", weight);
  m("bias", bias);
}

Tensor Conv2d::forward(const Tensor& x) const {
  if (!same_padding || x.rank() != 4) return conv2d(x, weight, value_if_any(bias), options);
  ConvOptions padded = options;
  padded.padding =
      tandem::same_padding({x.size(2), x.size(3)}, {weight.shape()[2], weight.shape()[3]},
                           options.stride, options.dilation);
  return conv2d(x, weight, value_if_any(bias), padded);
}

BatchNorm::BatchNorm(int64_t channels, const BatchNormOptions& options)
    : bias(init::constant({channels}, 0, options.dtype)),
      running_mean(init::constant({channels}, 0, compute_dtype(options.dtype)), false),
      running_var(init::constant({channels}, 1, compute_dtype(options.dtype)), false),
      options(options) {
  if (options.scale) weight.emplace(init::constant({channels}, 1, options.dtype));
}

void BatchNorm::members(Members& m) {
  if (weight) m.precise("weight", *weight);
  m.precise("bias", bias);
  m.buffer("running_mean", running_mean);
  m.buffer("running_var", running_var);
}

void update_running_statistics(const Variable& mean, const Variable& variance,
                               const BatchNormResult& batch, double momentum) {
  const Tensor& x = batch.output;
  const auto count = static_cast<double>(x.numel()) / static_cast<double>(x.size(1));
  if (count < 2) {
    fail(
        "BatchNorm: {} has under two values per channel, too few to train on; use a larger batch, "
        "or call eval()",
        x.spec());
  }
  const NoGrad no_grad;
  const double kept = 1 - momentum;
  mean.assign(cast(multiply_add(batch.mean, momentum, mean * kept), mean.dtype()));
  variance.assign(
      cast(multiply_add(batch.variance, momentum * count / (count - 1), variance * kept),
           variance.dtype()));
}

Tensor BatchNorm::forward(const Tensor& x) const {
  const Tensor scale = weight ? weight->value() : full_like(bias.spec(), 1);
  if (!is_training()) return batch_norm(x, running_mean, running_var, scale, bias, options.eps);
  const BatchNormResult batch = batch_norm_training(x, scale, bias, options.eps);

  update_running_statistics(running_mean, running_var, batch, options.momentum);
  return batch.output;
}

Tensor GlobalAvgPool2d::forward(const Tensor& x) {
  detail::require_image("GlobalAvgPool2d", x.spec());
  return mean(x, {2, 3});
}

Tensor Dropout::forward(const Tensor& x) const { return is_training() ? dropout(x, p) : x; }

Tensor Flatten::forward(const Tensor& x) { return flatten(x, 1); }

Tensor ReLU::forward(const Tensor& x) { return relu(x); }

}  // namespace tandem::nn
