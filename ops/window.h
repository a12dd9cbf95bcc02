// The geometry that convolution and pooling share: a window that slides over a padded image.
#pragma once

#include <cstdint>

#include "tandem/runtime/spec.h"

namespace tandem {

/// A height and a width. One number stands for both.
struct Size2d {
  constexpr Size2d(int64_t both = 1) : height(both), width(both) {}
  constexpr Size2d(int64_t height, int64_t width) : height(height), width(width) {}

  int64_t height;
  int64_t width;
};

/// One number for every side, two for height and width, or all four.
struct Padding2d {
  constexpr Padding2d(int64_t all = 0) : Padding2d(all, all) {}
  constexpr Padding2d(int64_t height, int64_t width) : Padding2d(height, height, width, width) {}
  constexpr Padding2d(int64_t top, int64_t bottom, int64_t left, int64_t right)
      : top(top), bottom(bottom), left(left), right(right) {}

  int64_t top, bottom, left, right;
};

/// TensorFlow's SAME: the least padding that gives ceil(side / stride) places, with any odd row or
/// column after the image.
Padding2d same_padding(Size2d image, Size2d size, Size2d stride, Size2d dilation = 1);

}  // namespace tandem
