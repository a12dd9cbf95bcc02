#include "tandem/ops/pool.h"

#include "tandem/ops/internal/batching.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/view.h"

namespace tandem {
namespace {

using detail::as_kernel_image;

std::vector<Spec> pooled_shape(const Signature& call) {
  const Spec& x = call.inputs[0];
  const Window window = call.attrs.as<PoolAttrs>().window;
  const Size2d size = window.positions(call.op.name, x);
  const Padding2d& pad = window.padding;
  if (std::max(pad.top, pad.bottom) >= window.size.height ||
      std::max(pad.left, pad.right) >= window.size.width || x.shape()[2] * x.shape()[3] == 0) {
    fail(
        "{}: with padding {}, a {}x{} window would hold nothing of {}; pad by less than the window",
        call.op.name, Dims{pad.top, pad.bottom, pad.left, pad.right}, window.size.height,
        window.size.width, x);
  }
  return {detail::image_spec(x, x.shape()[1], size)};
}

std::vector<Spec> unpooled_shape(const Signature& call) {
  const Spec& x = call.inputs[0];
  return {detail::image_spec(x, x.shape()[1], call.attrs.as<PoolAttrs>().image)};
}

template <const Op& Adjoint>
void linear_gradient(GradientCall& call) {
  call.set(0, apply(Adjoint, {as_kernel_image(call.upstream())}, call.attrs()));
}

// The last input only says where the maxima are, so nothing flows to it this way.
template <const Op& Adjoint>
void routed_gradient(GradientCall& call) {
  call.give(0, [&] {
    const Tensor& x = call.input(call.input_count() - 1);
    return apply(Adjoint, {as_kernel_image(call.upstream()), x}, call.attrs());
  });
}

Tensor pool(const Op& op, const Tensor& x, Size2d size, const PoolOptions& options) {
  detail::require_image(op.name, x.spec());
  const PoolAttrs attrs{{size, options.stride.value_or(size), options.padding, 1},
                        options.count_include_pad ? 1 : 0,
                        {x.shape()[2], x.shape()[3]}};
  return apply(op, {as_kernel_image(x)}, Attrs::of(attrs));
}

Tensor pool_batch(const detail::BatchCall& call) {
  const Tensor x = as_kernel_image(detail::merged(call, 0));
  const Tensor y = call.inputs.size() == 1
                       ? apply(call.op, {x}, call.attrs)
                       : apply(call.op, {x, as_kernel_image(detail::merged(call, 1))}, call.attrs);
  return reshape(y, detail::with_batch(call.size, call.output.shape()));
}

Tensor sample(const Op& op, const TensorList& x) {
  if (x.size() == 1) return pool(op, x[0], 3, {1, 1});
  return apply(op, {x[0], x[1]}, Attrs::of(PoolAttrs{{3, 1, 1, 1}, 1, x[0].size(2)}));
}

constexpr Op pooling(const char* name, ShapeRule shape, GradientRule gradient, Reads reads,
                     detail::Traits traits) {
  return {.name = name,
          .attribute_names = "size:2 stride:2 padding:4 dilation:2 count_include_pad image:2",
          .shape = shape,
          .traits = traits,
          .gradient = gradient,
          .reads = {reads},
          .batch = pool_batch,
          .sample = {reads == reads_input(1) ? "image image" : "image", sample}};
}

using Kind = detail::Traits::Kind;

}  // namespace

constinit const Op ops::max_pool2d =
    pooling("max_pool2d", pooled_shape, routed_gradient<max_pool2d_gradient>, reads_input(0),
            {.kind = Kind::largest});
constinit const Op ops::max_pool2d_gradient =
    pooling("max_pool2d_gradient", unpooled_shape, routed_gradient<max_pool2d_select>,
            reads_input(1), {.kind = Kind::largest, .gradient_of = &max_pool2d});
constinit const Op ops::max_pool2d_select = pooling(
    "max_pool2d_select", pooled_shape, routed_gradient<max_pool2d_gradient>, reads_input(1), {});
constinit const Op ops::avg_pool2d = pooling(
    "avg_pool2d", pooled_shape, linear_gradient<avg_pool2d_gradient>, 0, {.kind = Kind::mean});
constinit const Op ops::avg_pool2d_gradient =
    pooling("avg_pool2d_gradient", unpooled_shape, linear_gradient<avg_pool2d>, 0,
            {.kind = Kind::mean, .gradient_of = &avg_pool2d, .is_for_training = true});

Tensor max_pool2d(const Tensor& x, Size2d size, const PoolOptions& options) {
  return pool(ops::max_pool2d, x, size, options);
}

Tensor avg_pool2d(const Tensor& x, Size2d size, const PoolOptions& options) {
  return pool(ops::avg_pool2d, x, size, options);
}

OpList families::pools() {
  return {&ops::max_pool2d, &ops::avg_pool2d, &ops::avg_pool2d_gradient, &ops::max_pool2d_gradient,
          &ops::max_pool2d_select};
}

}  // namespace tandem
