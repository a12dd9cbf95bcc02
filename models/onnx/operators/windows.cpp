// Convolutions and pools. One dimension is treated as an image of one row.
#include "tandem/models/onnx/internal/operator.h"
#include "tandem/ops/conv.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/join.h"
#include "tandem/ops/pool.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::onnx_format {
namespace {

Tensor as_image(const Tensor& x) {
  if (x.rank() != 3 && x.rank() != 4) fail("got {}, but supports one or two dimensions", x.spec());
  return x.rank() == 3 ? expand_dims(x, 2) : x;
}

Tensor like_input(const Call& c, const Tensor& image) {
  return c[0].rank() == 3 ? squeeze(image, 2) : image;
}

Size2d pair_of(const Call& c, const char* name, int64_t otherwise) {
  const size_t count = c[0].rank() - 2;
  const auto values = c.get<Integers>(name, Integers(count, otherwise));
  if (values.size() != count) fail("its {} do not suit {}", name, c[0].spec());
  return {count == 1 ? otherwise : values[0], values.back()};
}

Window window_of(const Call& c, const Tensor& image, Size2d size) {
  Window window{size, pair_of(c, "strides", 1), 0, pair_of(c, "dilations", 1)};
  const auto mode = c.get<std::string>("auto_pad", "NOTSET");
  if (mode.starts_with("SAME")) {
    const Padding2d same =
        same_padding({image.size(2), image.size(3)}, size, window.stride, window.dilation);
    window.padding =
        mode == "SAME_UPPER" ? same : Padding2d(same.bottom, same.top, same.right, same.left);
  } else if (const auto* pads = c.find<Integers>("pads"); pads != nullptr && mode != "VALID") {
    const Integers& p = *pads;
    if (std::ssize(p) != 2 * int64_t{c[0].rank() - 2}) fail("its pads do not suit {}", c[0].spec());
    window.padding =
        p.size() == 2 ? Padding2d(0, 0, p[0], p[1]) : Padding2d(p[0], p[2], p[1], p[3]);
  }
  return window;
}

Tensor convolution(const Call& c) {
  const Tensor x = as_image(c[0]);
  const Tensor weight = as_image(c[1]);
  const Window window = window_of(c, x, {weight.size(2), weight.size(3)});
  const ConvOptions options{window.stride, window.padding, window.dilation,
                            c.get<int64_t>("group", 1)};
  return like_input(c, c.node.op == "Conv" ? conv2d(x, weight, c.optional(2), options)
                                           : conv_transpose2d(x, weight, c.optional(2), options,
                                                              pair_of(c, "output_padding", 0)));
}

// What ceil_mode adds after one axis. A window may not start in the padding there.
int64_t overhang(int64_t side, int64_t size, int64_t stride, int64_t before, int64_t after) {
  const int64_t span = side + before + after - size;
  const int64_t last = (span + stride - 1) / stride * stride;
  return last < side + before ? std::max<int64_t>(last - span, 0) : 0;
}

Tensor pool(const Call& c) {
  Tensor x = as_image(c[0].dtype() == u8 || c[0].dtype() == i8 ? cast(c[0], f32) : c[0]);
  const auto [size, stride, stated, dilation] = window_of(c, x, pair_of(c, "kernel_shape", 1));
  Size2d extra = 0;
  if (c.flag("ceil_mode") && std::min(stride.height, stride.width) > 0) {
    extra = {overhang(x.size(2), size.height, stride.height, stated.top, stated.bottom),
             overhang(x.size(3), size.width, stride.width, stated.left, stated.right)};
  }
  PoolOptions options{stride, stated, c.flag("count_include_pad")};
  // An average may count the stated padding, but never the overhang.
  if (options.count_include_pad && extra.height + extra.width > 0) {
    x = pad(x, {{0, 0}, {0, 0}, {stated.top, stated.bottom}, {stated.left, stated.right}});
    options = {stride, 0, false};
  }
  options.padding.bottom += extra.height;
  options.padding.right += extra.width;
  const Tensor y = (c.node.op == "MaxPool" ? max_pool2d : avg_pool2d)(x, size, options);
  return like_input(c, cast(y, c[0].dtype()));
}

}  // namespace

std::vector<Operator> window_operators() {
  constexpr std::string_view pool_attributes =
      "kernel_shape#2 strides pads auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations=1 "
      "ceil_mode "
      "count_include_pad storage_order";
  return {
      {"Conv", 1,
       "kernel_shape#2 strides pads auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations group",
       convolution},
      {"ConvTranspose", 1,
       "kernel_shape#2 strides pads auto_pad=NOTSET|VALID dilations group output_padding",
       convolution},
      {"MaxPool", 1, pool_attributes, pool},
      {"AveragePool", 1, pool_attributes, pool},
  };
}

}  // namespace tandem::onnx_format
