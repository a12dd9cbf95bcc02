#include "tandem/ops/norm.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/math.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"

namespace tandem {
namespace {

using detail::as_kernel_image;

struct NormAttrs {
  double eps;
};

// `values`, one per channel, shaped to broadcast against `x`.
Tensor along_channels(const Tensor& values, const Tensor& x) {
  Shape shape = Shape::filled(x.rank() - 1, 1);
  shape[0] = x.shape()[1];
  return reshape(values, shape);
}

// A per-channel value in the dtype that `x` is normalised in.
Tensor channel_values(const char* role, const Tensor& values, const Tensor& x) {
  detail::require_float("batch_norm", x.spec());
  if (x.rank() < 2) fail("batch_norm: got {}; reshape it to [batch,channels,...]", x.spec());
  if (values.shape() != Shape{x.shape()[1]} ||
      compute_dtype(values.dtype()) != compute_dtype(x.dtype())) {
    fail("batch_norm: the {} is {}, but the input is {}; pass {}[{}], one value per channel", role,
         values.spec(), x.spec(), compute_dtype(x.dtype()), x.shape()[1]);
  }
  return detail::widened(values);
}

// One multiply_add over `x`, which a graph can fuse, or fold into the convolution before it.
Tensor normalise(const Tensor& x, const Tensor& mean, const Tensor& variance, const Tensor& weight,
                 const Tensor& bias, double eps) {
  const Tensor scale = weight * rsqrt(variance + eps);
  return cast(multiply_add(x, along_channels(scale, x), along_channels(bias - mean * scale, x)),
              x.dtype());
}

void expand_training(Inputs inputs, const Attrs& attrs, std::span<Tensor> outputs) {
  auto [mean, variance] = apply<2>(ops::channel_moments, {inputs[0]});
  outputs[0] =
      normalise(*inputs[0], mean, variance, *inputs[1], *inputs[2], attrs.as<NormAttrs>().eps);
  outputs[1] = std::move(mean);
  outputs[2] = std::move(variance);
}

// The gradient of x is g * scale, plus what reaches it through the mean and the variance, which is
// linear in x within a channel. So the whole needs one pass for two sums, and two multiply_adds.
void training_gradient(GradientCall& call) {
  const Tensor& x = call.input(0);
  const Tensor& mean = call.output(1);
  const int64_t count = x.numel() / std::max<int64_t>(x.shape()[1], 1);
  const Tensor g = call.upstream(0).defined() ? as_kernel_image(call.upstream(0)) : zeros_like(x);
  const auto sums = apply<2>(ops::channel_sums, {g, x, mean});
  const Tensor inverse_std = rsqrt(call.output(2) + call.attrs().as<NormAttrs>().eps);
  const Tensor weight_gradient = sums[1] * inverse_std;
  call.set(1, weight_gradient);
  call.set(2, sums[0]);
  call.give(0, [&] {
    const Tensor scale = call.input(1) * inverse_std;
    Tensor of_mean = -(scale * sums[0]);
    Tensor of_variance = scale * inverse_std * weight_gradient * -0.5;
    if (call.upstream(1).defined()) of_mean += call.upstream(1);
    if (call.upstream(2).defined()) of_variance += call.upstream(2);
    const Tensor slope = of_variance * 2 / count;
    const Tensor intercept = of_mean / count - slope * mean;
    const Tensor through_statistics =
        multiply_add(x, along_channels(slope, x), along_channels(intercept, x));
    return cast(multiply_add(g, along_channels(scale, x), through_statistics), x.dtype());
  });
}

void channel_sums_gradient(GradientCall& call) {
  const Tensor& x = call.input(1);
  const auto upstream = [&](int output) {
    return call.upstream(output).defined() ? call.upstream(output) : zeros_like(call.output(0));
  };
  const Tensor of_products = along_channels(upstream(1), x);
  call.give(0, [&] {
    return cast(multiply_add(x - along_channels(call.input(2), x), of_products,
                             along_channels(upstream(0), x)),
                x.dtype());
  });
  call.give(1, [&] { return cast(call.input(0) * of_products, x.dtype()); });
  call.give(2, [&] { return -(upstream(1) * call.output(0)); });
}

std::vector<Spec> two_per_channel(const Signature& call) {
  const Spec& x = call.inputs[0];
  const Spec per_channel(compute_dtype(x.dtype()), {x.shape()[1]}, x.device());
  return {per_channel, per_channel};
}

bool any_input(const Attrs& /*attrs*/, size_t /*input*/) { return true; }

constexpr Reads training_reads =
    reads_input(0) | reads_input(1) | reads_output(1) | reads_output(2);

}  // namespace

constinit const Op ops::batch_norm_training{
    .name = "batch_norm_training",
    .attribute_names = "eps:real",

    .expand = expand_training,
    .gradient = training_gradient,
    .reads = {training_reads, training_reads, training_reads}};

constinit const Op ops::channel_moments{
    .name = "channel_moments", .shape = two_per_channel, .reads_slice = any_input};

constinit const Op ops::channel_sums{.name = "channel_sums",
                                     .shape = two_per_channel,
                                     .reads_slice = any_input,
                                     .gradient = channel_sums_gradient};

Tensor batch_norm(const Tensor& x, const Tensor& mean, const Tensor& variance, const Tensor& weight,
                  const Tensor& bias, double eps) {
  const std::array values{channel_values("mean", mean, x), channel_values("variance", variance, x),
                          channel_values("weight", weight, x), channel_values("bias", bias, x)};
  return normalise(x, values[0], values[1], values[2], values[3], eps);
}

BatchNormResult batch_norm_training(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                    double eps) {
  const std::array values{channel_values("weight", weight, x), channel_values("bias", bias, x)};
  auto [output, mean, variance] =
      apply<3>(ops::batch_norm_training, {as_kernel_image(x), values[0], values[1]},
               Attrs::of(NormAttrs{eps}));
  return {std::move(output), std::move(mean), std::move(variance)};
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  detail::require_float("layer_norm", x.spec());
  if (weight.rank() == 0 || weight.rank() > x.rank() ||
      !std::equal(weight.shape().begin(), weight.shape().end(), x.shape().end() - weight.rank()) ||
      (bias.defined() && bias.shape() != weight.shape())) {
    fail("layer_norm: the weight {} does not suit {}; it and the bias need the input's last sizes",
         weight.spec(), x.spec());
  }
  Dims axes;
  for (int axis = -weight.rank(); axis < 0; ++axis) axes.push_back(axis);
  const Tensor wide = detail::widened(x);
  const Tensor centred = wide - mean(wide, axes, true);
  const Tensor unit = centred * rsqrt(mean(square(centred), axes, true) + eps);
  return cast(bias.defined() ? multiply_add(unit, weight, bias) : unit * weight, x.dtype());
}

}  // namespace tandem
