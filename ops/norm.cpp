#include "tandem/ops/norm.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/formula.h"
#include "tandem/ops/internal/statistics.h"
#include "tandem/ops/math.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"

namespace tandem {
namespace {

using detail::as_kernel_image;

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

// One op over `x`, which a graph can fuse, or fold into the convolution before it. The centre is
// taken away first: within the shift, a large one would round the other terms away.
Tensor normalise(const Tensor& x, const Tensor& centre, const Tensor& scale, const Tensor& shift) {
  return apply(ops::normalise,
               {x, along_channels(centre, x), along_channels(scale, x), along_channels(shift, x)});
}

std::vector<Spec> normalise_shape(const Signature& call) {
  const Spec& x = call.inputs[0];
  detail::require_float(call.op.name, x);
  for (const Spec& input : call.inputs.subspan(1))
    detail::require_same_dtype(call.op.name, Spec(compute_dtype(x.dtype()), x.shape()), input);
  return {elementwise_spec(call, x.dtype())};
}

void normalise_gradient(GradientCall& call) {
  const Tensor g = detail::widened(call.upstream());
  if (call.needs(0) || call.needs(1)) {
    const Tensor scaled = g * call.input(2);
    call.give(0, [&] { return cast(scaled, call.upstream().dtype()); });
    call.give(1, [&] { return -scaled; });
  }
  call.give(2, [&] {
    const Tensor zero = Scalar(0).to_tensor(g.dtype(), "normalise");
    return apply(ops::normalise, {detail::widened(call.input(0)), call.input(1), g, zero});
  });
  call.set(3, g);
}

// The outputs are the result, and then those of `channel_moments`.
void expand_training(Inputs inputs, const Attrs& attrs, std::span<Tensor> outputs) {
  std::array moments = apply<4>(ops::channel_moments, {inputs[0]}, attrs);
  const auto& [mean, variance, excess, inverse_std] = moments;
  const Tensor scale = *inputs[1] * inverse_std;
  outputs[0] = normalise(*inputs[0], mean, scale, multiply_add(excess, scale, *inputs[2]));
  std::ranges::move(moments, outputs.begin() + 1);
}

// The gradient of x is g * scale, plus what reaches it through the mean and the variance, which is
// linear in x within a channel. So the whole needs one pass for two sums, and two more over x. The
// excess counts as a constant.
void training_gradient(GradientCall& call) {
  const Tensor& x = call.input(0);
  const Tensor& mean = call.output(1);
  const Tensor& excess = call.output(3);
  const int64_t count = x.numel() / std::max<int64_t>(x.shape()[1], 1);
  const Tensor g = call.upstream(0).defined() ? as_kernel_image(call.upstream(0)) : zeros_like(x);
  const auto sums = apply<2>(ops::channel_sums, {g, x, mean});
  const Tensor& inverse_std = call.output(4);
  const Tensor weight_gradient = multiply_add(excess, sums[0], sums[1]) * inverse_std;
  call.set(1, weight_gradient);
  call.set(2, sums[0]);
  call.give(0, [&] {
    const Tensor scale = call.input(1) * inverse_std;
    Tensor of_mean = -(scale * sums[0]);
    Tensor of_variance = scale * inverse_std * weight_gradient * -0.5;
    if (call.upstream(1).defined()) of_mean += call.upstream(1);
    if (call.upstream(2).defined()) of_variance += call.upstream(2);
    if (call.upstream(4).defined())
      of_variance += call.upstream(4) * inverse_std * square(inverse_std) * -0.5;
    const Tensor slope = of_variance * 2 / count;
    const Tensor through_statistics =
        normalise(detail::widened(x), mean, slope, multiply_add(slope, excess, of_mean / count));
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

template <size_t Outputs>
std::vector<Spec> per_channel(const Signature& call) {
  const Spec& x = call.inputs[0];
  return std::vector(Outputs, Spec(compute_dtype(x.dtype()), {x.shape()[1]}, x.device()));
}

// The axes of `x` that `weight` spans.
Dims last_axes(const char* op, const Tensor& x, const Tensor& weight, const Tensor& bias = {}) {
  detail::require_float(op, x.spec());
  if (weight.rank() == 0 || weight.rank() > x.rank() ||
      !std::equal(weight.shape().begin(), weight.shape().end(), x.shape().end() - weight.rank()) ||
      (bias.defined() && bias.shape() != weight.shape())) {
    fail("{}: the weight {} does not suit {}; it {} the input's last sizes", op, weight.spec(),
         x.spec(), bias.defined() ? "and the bias need" : "needs");
  }
  Dims axes;
  for (int axis = -weight.rank(); axis < 0; ++axis) axes.push_back(axis);
  return axes;
}

bool any_input(const Attrs& /*attrs*/, size_t /*input*/) { return true; }

constexpr Reads training_reads =
    reads_input(0) | reads_input(1) | reads_output(1) | reads_output(3) | reads_output(4);

}  // namespace

constinit const Op ops::batch_norm_training{
    .name = "batch_norm_training",
    .attribute_names = "eps:real",
    .expand = expand_training,
    .gradient = training_gradient,
    .reads = {training_reads, training_reads, training_reads},
    .sample = {"image channels channels", [](const Op&, const TensorList& x) {
                 return tandem::batch_norm_training(x[0], x[1], x[2]).output;
               }}};

constinit const Op ops::normalise = formulas::elementwise<4>(
    "normalise",
    [](auto x, auto centre, auto scale, auto shift) { return ((x - centre) * scale) + shift; },
    {{reads_input(2), reads_input(2), reads_input(0) | reads_input(1)}, normalise_gradient},
    {.shape = normalise_shape, .kind = detail::Traits::Kind::affine});

constinit const Op ops::channel_moments{
    .name = "channel_moments",
    .attribute_names = "eps:real",
    .shape = per_channel<4>,
    .reads_slice = any_input,
    .traits = {.is_for_training = true},
    .sample = {"image", [](const Op& op, const TensorList& x) { return apply<4>(op, {x[0]})[1]; }}};

constinit const Op ops::channel_sums{
    .name = "channel_sums",
    .shape = per_channel<2>,
    .reads_slice = any_input,
    .gradient = channel_sums_gradient,
    .sample = {"image image channels", [](const Op& op, const TensorList& x) {
                 return apply<2>(op, {x[0], x[1], x[2]})[1];
               }}};

Tensor batch_norm(const Tensor& x, const Tensor& mean, const Tensor& variance, const Tensor& weight,
                  const Tensor& bias, double eps) {
  const std::array values{channel_values("mean", mean, x), channel_values("variance", variance, x),
                          channel_values("weight", weight, x), channel_values("bias", bias, x)};
  return normalise(x, values[0], values[2] * rsqrt(values[1] + eps), values[3]);
}

BatchNormResult batch_norm_training(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                    double eps) {
  const std::array values{channel_values("weight", weight, x), channel_values("bias", bias, x)};
  auto [output, mean, variance, excess, inverse_std] =
      apply<5>(ops::batch_norm_training, {as_kernel_image(x), values[0], values[1]},
               Attrs::of(NormAttrs{eps}));
  return {std::move(output), std::move(mean), std::move(variance)};
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  const Dims axes = last_axes("layer_norm", x, weight, bias);
  const Tensor centred = detail::roughly_centred(detail::widened(x), axes);
  const Tensor scale = detail::inverse_deviation(centred, axes, eps);
  const Tensor unit = multiply_add(centred, scale, -(mean(centred, axes, true) * scale));
  return cast(bias.defined() ? multiply_add(unit, weight, bias) : unit * weight, x.dtype());
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  const ReduceAttrs axes{Axes(last_axes("rms_norm", x, weight)).mask("rms_norm", x.spec()), 1};
  const Tensor wide = detail::widened(x);
  const Tensor squares = apply(ops::sum_squares, {wide}, Attrs::of(axes));
  const Tensor scale = cast(rsqrt((squares / weight.numel()) + eps), wide.dtype());
  return cast(wide * scale * weight, x.dtype());
}

OpList families::norms() {
  return {&ops::batch_norm_training, &ops::normalise, &ops::channel_moments, &ops::channel_sums};
}

}  // namespace tandem
