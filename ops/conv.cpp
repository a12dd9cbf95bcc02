#include "tandem/ops/conv.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/batching.h"
#include "tandem/ops/internal/fusion.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"

namespace tandem {
namespace {

using detail::as_kernel_image;

std::vector<Spec> conv_shape(const Signature& call) {
  const Spec& x = call.inputs[0];
  const Spec& weight = call.inputs[1];
  const auto attrs = call.attrs.as<ConvAttrs>();
  const int64_t channels = weight.shape()[0];
  if (attrs.groups < 1 || channels % attrs.groups != 0 || x.shape()[1] % attrs.groups != 0) {
    fail(
        "conv2d: {} groups do not suit input {} and weight {}; groups must divide the input and "
        "the output channels",
        attrs.groups, x, weight);
  }
  if (x.shape()[1] / attrs.groups != weight.shape()[1]) {
    fail(
        "conv2d: input {} has {} channels, but weight {} with {} group(s) takes {}; inputs are "
        "NCHW, so transpose an NHWC one, or fix the layer width",
        x, x.shape()[1], weight, attrs.groups, weight.shape()[1] * attrs.groups);
  }
  const Spec output = detail::image_spec(x, channels, attrs.window.positions("conv2d", x));
  return detail::fused_outputs(call, output);
}

std::vector<Spec> input_gradient_shape(const Signature& call) {
  const auto attrs = call.attrs.as<ConvAttrs>();
  const int64_t channels = call.inputs[1].shape()[1] * attrs.groups;
  const Spec output = detail::image_spec(call.inputs[0], channels, attrs.image);
  return detail::fused_outputs(call, output);
}

std::vector<Spec> weight_gradient_shape(const Signature& call) {
  const Spec& x = call.inputs[0];
  const auto attrs = call.attrs.as<ConvAttrs>();
  const Shape shape{call.inputs[1].shape()[1], x.shape()[1] / attrs.groups,
                    attrs.window.size.height, attrs.window.size.width};
  detail::check_fusion(call, call.inputs[1]);
  return {Spec(x.dtype(), shape, x.device())};
}

// Applies one of the three ops with the geometry of a recorded call.
Tensor sibling(const Op& op, const GradientCall& call, const Tensor& a, const Tensor& b) {
  return apply(op, {a, b}, call.attrs());
}

Tensor gradient_of_weight(const GradientCall& call, const Tensor& image, const Tensor& upstream) {
  return cast(sibling(ops::conv2d_weight_gradient, call, image, upstream),
              call.input_spec(1).dtype());
}

void conv_gradient(GradientCall& call) {
  const Tensor g = as_kernel_image(call.upstream());
  call.give(0, [&] { return sibling(ops::conv2d_input_gradient, call, g, call.input(1)); });
  call.give(1, [&] { return gradient_of_weight(call, call.input(0), g); });
  if (call.input_count() > 2) call.give(2, [&] { return sum(g, {0, 2, 3}); });
}

void input_gradient_gradient(GradientCall& call) {
  const Tensor g = as_kernel_image(call.upstream());
  call.give(0, [&] { return sibling(ops::conv2d, call, g, call.input(1)); });
  call.give(1, [&] { return gradient_of_weight(call, g, call.input(0)); });
}

void weight_gradient_gradient(GradientCall& call) {
  const Tensor& g = call.upstream();
  call.give(0, [&] { return sibling(ops::conv2d_input_gradient, call, call.input(1), g); });
  call.give(1, [&] { return sibling(ops::conv2d, call, call.input(0), g); });
}

// Each of the three multiplies every weight once at every output pixel.
int64_t conv_flops(const Signature& call, const Spec& output) {
  const bool gives_weight = &call.op == &ops::conv2d_weight_gradient;
  const Shape& pixels =
      (&call.op == &ops::conv2d ? output : call.inputs[gives_weight ? 1 : 0]).shape();
  return 2 * (gives_weight ? output : call.inputs[1]).numel() * pixels[0] * pixels[2] * pixels[3];
}

// The programs read any strides.
bool reads_slice(const Attrs& attrs, size_t input) {
  const auto* fusion = attrs.find<detail::Fusion>();
  return fusion != nullptr && (input == 0 ? fusion->prologue.has_value() : input > 1);
}

// The batch joins the images. Filters that vary have no rule, nor has a gradient for each.
Tensor conv_batch(const detail::BatchCall& call) {
  const auto images = [&](size_t input) { return as_kernel_image(detail::merged(call, input)); };
  if (&call.op == &ops::conv2d_weight_gradient)
    return call.is_summed ? apply(call.op, {images(0), images(1)}, call.attrs) : Tensor();
  if (std::count(call.varies.begin() + 1, call.varies.end(), true) != 0) return {};
  TensorList inputs = call.inputs;
  inputs[0] = images(0);
  return reshape(detail::apply_to(call.op, inputs, call.attrs),
                 detail::with_batch(call.size, call.output.shape()));
}

Tensor sample(const Op& op, const TensorList& x) {
  if (&op == &ops::conv2d) return conv2d(x[0], x[1], {}, {.padding = 1});
  return apply(op, {x[0], x[1]}, Attrs::of(ConvAttrs{{3, 1, 1, 1}, 1, x[0].size(2)}));
}

constexpr Op convolution(const char* name, ShapeRule shape, GradientRule gradient,
                         detail::Traits traits) {
  traits.kind = detail::Traits::Kind::weighted_sum;
  return {.name = name,
          .attribute_names = "kernel:2 stride:2 padding:4 dilation:2 groups image:2",
          .shape = shape,
          .reads_slice = reads_slice,
          .traits = traits,
          .flops = conv_flops,
          .gradient = gradient,
          .reads = {reads_input(1), reads_input(0)},
          .batch = conv_batch,
          .sample = {traits.channel_axis ? "image filters" : "image image", sample}};
}

}  // namespace

constinit const Op ops::conv2d =
    convolution("conv2d", conv_shape, conv_gradient, {.channel_axis = 1});
constinit const Op ops::conv2d_input_gradient =
    convolution("conv2d_input_gradient", input_gradient_shape, input_gradient_gradient,
                {.channel_axis = 1, .gradient_of = &conv2d});
constinit const Op ops::conv2d_weight_gradient =
    convolution("conv2d_weight_gradient", weight_gradient_shape, weight_gradient_gradient,
                {.gradient_of = &conv2d, .by_input = 1, .sums_batch = true});

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvOptions& options) {
  detail::require_image("conv2d", x.spec());
  const DType dtype = detail::contraction_dtype("conv2d", x, weight, bias);
  if (weight.rank() != 4) {
    fail("conv2d: the weight is {}; reshape it to [out,in/groups,height,width]", weight.spec());
  }
  const Window window{
      {weight.shape()[2], weight.shape()[3]}, options.stride, options.padding, options.dilation};
  const Attrs attrs = Attrs::of(ConvAttrs{window, options.groups, {x.shape()[2], x.shape()[3]}});
  const Tensor image = as_kernel_image(cast(x, dtype));
  if (!bias.defined()) return apply(ops::conv2d, {image, weight}, attrs);
  return apply(ops::conv2d, {image, weight, contiguous(cast(bias, dtype))}, attrs);
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvOptions& options, Size2d output_padding) {
  constexpr const char* name = "conv_transpose2d";
  detail::require_image(name, x.spec());
  const DType dtype = detail::contraction_dtype(name, x, weight, bias);
  const auto& [stride, padding, dilation, groups] = options;
  if (weight.rank() != 4 || weight.size(0) != x.size(1) || groups < 1 || x.size(1) % groups != 0) {
    fail(
        "{}: the weight {} in {} group(s) does not suit {}; it must be "
        "[in,out/groups,height,width]",
        name, weight.spec(), groups, x.spec());
  }
  const auto side = [&](int axis, int64_t Size2d::* field, int64_t cut) {
    return ((x.size(axis) - 1) * stride.*field) + ((weight.size(axis) - 1) * dilation.*field) + 1 +
           output_padding.*field - cut;
  };
  const Window window{{weight.size(2), weight.size(3)}, stride, padding, dilation};
  const Size2d image{side(2, &Size2d::height, padding.top + padding.bottom),
                     side(3, &Size2d::width, padding.left + padding.right)};
  if (std::min(image.height, image.width) < 1)
    fail("{}: the padding leaves nothing of {}; pad by less", name, x.spec());
  const Size2d places = window.positions(name, Spec(dtype, {1, 1, image.height, image.width}));
  if (places.height != x.size(2) || places.width != x.size(3))
    fail("{}: the output padding must be 0 or more, and less than the stride", name);
  const Tensor y = apply(ops::conv2d_input_gradient, {as_kernel_image(cast(x, dtype)), weight},
                         Attrs::of(ConvAttrs{window, groups, image}));
  return bias.defined() ? y + reshape(cast(bias, dtype), {y.size(1), 1, 1}) : y;
}

OpList families::convolutions() {
  return {&ops::conv2d, &ops::conv2d_input_gradient, &ops::conv2d_weight_gradient};
}

}  // namespace tandem
