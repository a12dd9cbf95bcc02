#include "tandem/ops/window.h"

#include "tandem/ops/internal/attributes.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {

Padding2d same_padding(Size2d image, Size2d size, Size2d stride, Size2d dilation) {
  const auto total = [&](int64_t Size2d::* axis) {
    const int64_t extent = ((size.*axis - 1) * dilation.*axis) + 1;
    const int64_t left_over = ((image.*axis - 1) % std::max<int64_t>(stride.*axis, 1)) + 1;
    return std::max<int64_t>(extent - left_over, 0);
  };
  const Size2d both{total(&Size2d::height), total(&Size2d::width)};
  return {both.height / 2, (both.height + 1) / 2, both.width / 2, (both.width + 1) / 2};
}

Size2d Window::positions(const char* op, const Spec& image) const {
  constexpr int64_t limit = int64_t{1} << 24;
  const auto require = [&](const char* what, const Dims& values, int64_t least) {
    if (std::ranges::min(values) < least || std::ranges::max(values) > limit) {
      fail("{}: the {} is {}; use {} to {}", op, what, values, least, limit);
    }
  };
  require("kernel size", {size.height, size.width}, 1);
  require("stride", {stride.height, stride.width}, 1);
  require("dilation", {dilation.height, dilation.width}, 1);
  require("padding", {padding.top, padding.bottom, padding.left, padding.right}, 0);

  const Size2d padded{image.shape()[2] + padding.top + padding.bottom,
                      image.shape()[3] + padding.left + padding.right};
  const Size2d extent{((size.height - 1) * dilation.height) + 1,
                      ((size.width - 1) * dilation.width) + 1};
  if (extent.height > padded.height || extent.width > padded.width) {
    fail(
        "{}: the {}x{} window is larger than the input {}, which is {}x{} when padded; use a "
        "larger input or more padding",
        op, extent.height, extent.width, image, padded.height, padded.width);
  }
  return {((padded.height - extent.height) / stride.height) + 1,
          ((padded.width - extent.width) / stride.width) + 1};
}

}  // namespace tandem
