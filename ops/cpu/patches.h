// A convolution as a product. Row p of the patch matrix holds what output pixel p reads from a
// channels-last image: tap by tap, then channel by channel. Only one block of it exists at a time.
#pragma once

#include "tandem/ops/conv.h"
#include "tandem/ops/cpu/gemm.h"

namespace tandem::cpu_backend {

/// Along one image axis: position i reads, at tap t, index `origin + i * stride + t * dilation`.
struct PatchAxis {
  int64_t positions, taps;
  int64_t origin, stride, dilation;
  int64_t source_size;

  bool is_identity() const {
    return taps == 1 && origin == 0 && stride == 1 && positions == source_size;
  }
};

struct Patches {
  int64_t images;
  PatchAxis y, x;
  int64_t pixel_channels;  ///< In the image.
  int64_t channels;        ///< In one group.

  /// The patches of the forward pass over `image`, which gives `output`.
  static Patches forward(const ConvAttrs& attrs, const Shape& image, const Shape& output) {
    const Window& w = attrs.window;
    return {
        image[0],
        {output[2], w.size.height, -w.padding.top, w.stride.height, w.dilation.height, image[2]},
        {output[3], w.size.width, -w.padding.left, w.stride.width, w.dilation.width, image[3]},
        image[1],
        image[1] / attrs.groups};
  }

  int64_t rows() const { return images * y.positions * x.positions; }
  int64_t depth() const { return y.taps * x.taps * channels; }
  /// Whether the image already is the patch matrix, as for a 1x1 convolution.
  bool is_image() const { return y.is_identity() && x.is_identity(); }

  /// Writes a block of one group's patch matrix, with zeros for padding.
  template <class T>
  void stage(const T* image, int64_t group, Range pixels, Range depths, T* block,
             int64_t pitch) const {
    // Taps that are neighbours in memory are copied as one run.
    const bool joins_taps = x.dilation == 1 && channels == pixel_channels;
    const int64_t run_length = joins_taps ? x.taps * channels : channels;
    const int64_t depth_end = depths.begin + depths.size;
    for (int64_t k = depths.begin; k < depth_end;) {
      const int64_t length = std::min(depth_end - k, run_length - (k % run_length));
      const int64_t tap = k / channels;
      const int64_t first_column = ((x.origin + (tap % x.taps * x.dilation)) * pixel_channels) +
                                   (group * channels) + (k % channels);
      stage_run(image, pixels, y.origin + (tap / x.taps * y.dilation), {first_column, length},
                block + (k - depths.begin), pitch);
      k += length;
    }
  }

 private:
  // A first layer's runs are a few elements long, less work than calling memcpy.
  template <class T>
  static void copy_run(const T* source, int64_t count, T* target) {
    const auto copy_ends = [&]<int64_t Size>() {
      std::memcpy(target, source, Size * sizeof(T));
      std::memcpy(target + count - Size, source + count - Size, Size * sizeof(T));
    };
    if (count > 32 || count < 2) {
      std::memcpy(target, source, count * sizeof(T));
    } else if (count <= 4) {
      copy_ends.template operator()<2>();
    } else if (count <= 8) {
      copy_ends.template operator()<4>();
    } else if (count <= 16) {
      copy_ends.template operator()<8>();
    } else {
      copy_ends.template operator()<16>();
    }
  }

  // `run` is in elements of an image row, for the pixel at position 0.
  template <class T>
  void stage_run(const T* image, Range pixels, int64_t first_row, Range run, T* target,
                 int64_t pitch) const {
    const int64_t row_elements = x.source_size * pixel_channels;
    int64_t line = pixels.begin / x.positions;
    for (int64_t column = pixels.begin % x.positions, left = pixels.size; left > 0;
         ++line, column = 0) {
      const int64_t row = first_row + (line % y.positions * y.stride);
      const int64_t readable = row >= 0 && row < y.source_size ? row_elements : 0;
      const int64_t row_start = ((line / y.positions * y.source_size) + row) * row_elements;
      for (; column < x.positions && left > 0; ++column, --left, target += pitch) {
        const int64_t begin = run.begin + (column * x.stride * pixel_channels);
        const int64_t from = std::max<int64_t>(begin, 0);
        const int64_t to = std::min(begin + run.size, readable);
        if (to - from != run.size) std::fill_n(target, run.size, T{0});
        if (to > from) copy_run(image + row_start + from, to - from, target + (from - begin));
      }
    }
  }
};

}  // namespace tandem::cpu_backend
