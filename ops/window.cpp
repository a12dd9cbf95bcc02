#include "tandem/ops/window.h"

#include "tandem/runtime/internal/format.h"

namespace tandem {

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
