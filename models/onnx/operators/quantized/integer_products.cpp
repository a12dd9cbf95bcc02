// Matmuls and convolutions of codes. Their sums are exact.
#include "tandem/models/onnx/internal/quantized.h"
#include "tandem/models/onnx/internal/windows.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/integer_matmul.h"
#include "tandem/ops/join.h"
#include "tandem/ops/math.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/autocast.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::onnx_format {
namespace {

Tensor sums_of(const Coded& a, const Coded& b) {
  return integer_matmul(a.codes, b.codes, a.zero, b.zero);
}

// The input `first` is the scale of the result, and the next its zero point.
Tensor requantized(const Call& c, const Tensor& sums, const Tensor& scale, size_t first) {
  const Tensor& zero = c[first + 1];
  return codes_near(cast(sums, f32) * (scale / reshape(cast(c[first], f32), {})), reshape(zero, {}),
                    zero.dtype());
}

Tensor matmul_integer(const Call& c) {
  return integer_matmul(c[0], c[1], per_slice(c.optional(2), 2, -2),
                        per_slice(c.optional(3), 2, -1));
}

Tensor qlinear_matmul(const Call& c) {
  const Coded a = coded_input(c, 0, -2);
  const Coded b = coded_input(c, 3);
  return requantized(c, sums_of(a, b), a.scale * b.scale, 6);
}

Tensor qgemm(const Call& c) {
  Coded a = coded_input(c, 0, -2);
  Coded b = coded_input(c, 3);
  if (c.flag("transA")) a.codes = transpose(a.codes);
  if (c.flag("transB")) b.codes = transpose(b.codes);
  const Tensor sums = c.has(6) ? sums_of(a, b) + c[6] : sums_of(a, b);
  const Tensor scale = a.scale * c.get<double>("alpha", 1) * b.scale;
  return c.has(7) ? requantized(c, sums, scale, 7) : cast(sums, f32) * scale;
}

// `scale`, `zero` and `bias` are inputs, as those of the right operand and the result.
Tensor float_product(const Call& c, const Coded& a, size_t scale, size_t zero, size_t bias) {
  const Tensor y = scaled_product(
      a, {c[1], per_slice(cast(c[scale], f32), 2, -1), per_slice(c.optional(zero), 2, -1)});
  return cast(c.has(bias) ? y + c[bias] : y, c[scale].dtype());
}

Tensor matmul_integer_to_float(const Call& c) {
  const Coded a{c[0], per_slice(cast(c[2], f32), 2, -2), per_slice(c.optional(4), 2, -2)};
  return float_product(c, a, 3, 5, 6);
}

// Along one axis of a channels-last image, puts each window's pixels side by side, as channels.
Tensor unfolded(Tensor image, int axis, const Slide& slide, const Tensor& zero) {
  const int64_t starts = ((slide.places(image.size(axis)) - 1) * slide.stride) + 1;
  const auto margin = [&](int64_t size) {
    Shape shape = image.shape();
    shape[axis] = size;
    return zero.defined() ? broadcast_to(zero, shape) : zeros(shape, image.dtype());
  };
  if (slide.before + slide.after > 0)
    image = contiguous(concat({margin(slide.before), image, margin(slide.after)}, axis));
  std::vector<Tensor> pixels;
  for (int64_t first = 0; first < slide.span(); first += slide.dilation)
    pixels.push_back(slice(image, axis, first, first + starts, slide.stride));
  return pixels.size() == 1 ? pixels[0] : concat(pixels, -1);
}

// Gives [groups,pixels,filters], in which `shape` becomes that of the image with channels last.
Tensor patch_products(const Call& c, const Coded& x, const Coded& weight, int64_t groups,
                      Shape& shape) {
  const int rank = x.codes.rank();
  Tensor patches = contiguous(with_axis_moved(x.codes, 1, rank - 1));
  shape = patches.shape();
  shape[rank - 1] = groups;
  shape.push_back(weight.codes.size(1));
  patches = reshape(patches, shape);
  const Slides slides = slides_over_input(c, sides_of(weight.codes));
  for (int axis = rank - 2; axis > 0; --axis)
    patches = unfolded(patches, axis, slides[axis - 1], x.zero);
  shape = patches.shape();
  const Tensor rows = swapaxes(reshape(patches, merged(shape, 0, rank - 1)), 0, 1);
  const int64_t filters = weight.codes.size(0) / groups;
  const Tensor columns =
      reshape(with_axis_moved(weight.codes, 1, rank - 1), {groups, filters, shape.back()});
  const bool has_vector = weight.zero.defined() && weight.zero.rank() > 0;
  shape.erase(rank);
  shape[rank - 1] = weight.codes.size(0);
  return integer_matmul(rows, swapaxes(columns, 1, 2), x.zero,
                        has_vector ? reshape(weight.zero, {groups, 1, filters}) : weight.zero);
}

// `finish` is elementwise. It gets the sums, in i32 or f32, with their channels along axis 1.
Tensor convolved(const Call& c, const Coded& x, const Coded& weight,
                 const std::function<Tensor(const Tensor&)>& finish) {
  const int rank = x.codes.rank();
  const auto groups = c.get<int64_t>("group", 1);
  if (rank < 3 || weight.codes.rank() != rank || weight.codes.numel() == 0 ||
      part_size(x.codes.size(1), groups) != weight.codes.size(1) ||
      weight.codes.size(0) % groups != 0)
    fail("the weight {} does not suit {} in {} group(s)", weight.codes.spec(), x.codes.spec(),
         groups);
  if (x.zero.defined() && x.zero.rank() > 0)
    fail("the input's zero point is {}, but must be one number", x.zero.spec());

  // Few channels would leave most of a tile empty, and f32 holds their sums exactly. With this few,
  // no convolution goes by Winograd's method.
  constexpr int64_t most_terms = (1 << 24) / (255 * 255);
  if (rank <= 4 && weight.codes.size(1) < 16 &&
      merged(weight.codes.shape(), 1, rank).back() <= most_terms) {
    const Autocast exact(std::nullopt);
    const auto centred = [](const Coded& own) {
      return Coded{own.codes, ones({}), own.zero}.values();
    };
    const Tensor sums = run_operator(c, "Conv", c.node.attributes, c.opset,
                                     std::array{centred(x), centred(weight)});
    return finish(sums.device().is_cpu() ? sums : round(sums));  // cuDNN picks its own method.
  }
  Shape shape;
  const Tensor sums = patch_products(c, x, weight, groups, shape);
  const Tensor pixels = groups == 1 ? squeeze(sums, 0) : flatten(swapaxes(sums, 0, 1), 1);
  return with_axis_moved(reshape(finish(pixels), shape), rank - 1, 1);
}

Tensor conv_integer(const Call& c) {
  const auto operand = [&](size_t input) {
    return Coded{c[input], {}, per_slice(c.optional(input + 2), c[input].rank(), 0)};
  };
  return convolved(c, operand(0), operand(1), [](const Tensor& sums) { return cast(sums, i32); });
}

Tensor qlinear_conv(const Call& c) {
  const Coded x = coded_input(c, 0, 0);
  return convolved(c, x, coded_input(c, 3, 0), [&](const Tensor& sums) {
    const auto by_channel = [&](size_t input) { return per_slice(c[input], sums.rank(), 1); };
    return requantized(c, c.has(8) ? cast(sums, i32) + by_channel(8) : sums,
                       x.scale * by_channel(4), 6);
  });
}

}  // namespace

Tensor scaled_product(const Coded& a, const Coded& b) {
  return cast(sums_of(a, b), f32) * (a.scale * b.scale);
}

std::vector<Operator> integer_product_operators() {
  constexpr std::string_view window =
      "kernel_shape strides pads auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations group";
  return {
      {"MatMulInteger", 10, "", matmul_integer},
      {"QLinearMatMul", 10, "", qlinear_matmul},
      {"ConvInteger", 10, window, conv_integer},
      {"QLinearConv", 10, window, qlinear_conv},
      {"com.microsoft.QGemm", 1, "alpha transA transB", qgemm},
      {"com.microsoft.MatMulIntegerToFloat", 1, "", matmul_integer_to_float},
      {"com.microsoft.DynamicQuantizeMatMul", 1, "",
       [](const Call& c) { return float_product(c, quantized_to_fit(c[0]), 2, 3, 4); }},
  };
}

}  // namespace tandem::onnx_format
