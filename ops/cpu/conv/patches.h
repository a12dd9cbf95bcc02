// A convolution as a product. Row p of the patch matrix holds what output pixel p reads from a
// channels-last image: tap by tap, then channel by channel. Only one block of it exists at a time.
#pragma once

#include "tandem/ops/conv.h"
#include "tandem/ops/cpu/gemm/gemm.h"

namespace tandem::cpu_backend {

/// The i below `count` for which `first + i * step` lies in [0, limit).
constexpr Range steps_within(int64_t first, int64_t step, int64_t count, int64_t limit) {
  const auto reaching = [&](int64_t index) {
    return index <= first ? 0 : std::min(ceil_div(index - first, step), count);
  };
  return {reaching(0), std::max<int64_t>(reaching(limit) - reaching(0), 0)};
}

/// Along one image axis: position i reads, at tap t, index `origin + i * stride + t * dilation`.
struct PatchAxis {
  int64_t positions, taps;
  int64_t origin, stride, dilation;
  int64_t source_size;

  int64_t source(int64_t position, int64_t tap) const {
    return origin + (position * stride) + (tap * dilation);
  }
  /// The taps of a position that read no padding.
  Range taps_inside(int64_t position) const {
    return steps_within(source(position, 0), dilation, taps, source_size);
  }
  bool is_identity() const {
    return taps == 1 && origin == 0 && stride == 1 && positions == source_size;
  }
};

/// The one prologue that the kernels run: `relu((x - centre) * scale + shift)` in f32.
struct Prologue {
  int centre = 0, scale = 0, shift = 0;  ///< Inputs of the call with a value per channel, or 0.

  static Prologue of(const Signature& call);
  bool is_recognised() const { return scale != 0; }

  /// `copy_matrix` through it, for some channels of pixels that lie `pixel_pitch` apart.
  void copy(const Buffers& buffers, int64_t pixel_pitch, Range pixels, Range channels,
            float* target, int64_t pitch) const;
};

struct Patches {
  int64_t images;
  PatchAxis y, x;
  int64_t pixel_channels;  ///< In the image.
  int64_t channels;        ///< In one group.
  Prologue prologue = {};

  /// Takes the request's prologue, if it has one. The image may then be a slice.
  Patches with_prologue(const KernelRequest& request) const {
    const Prologue own = Prologue::of({request.op, request.inputs, request.attrs});
    if (!own.is_recognised()) return *this;
    return {images, y, x, pixel_pitch(request.inputs[0]), channels, own};
  }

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
  bool is_image() const { return y.is_identity() && x.is_identity() && !prologue.is_recognised(); }

  /// Adds what the block after this one reads of a large image: the next depths of these pixels, or
  /// else the first of as many pixels again. Windows share rows, so they add a part of the new
  /// ones.
  template <class T>
  void look_ahead(const T* image, Range pixels, Range depths, Lookahead& ahead) const {
    const int64_t row_elements = x.source_size * pixel_channels;
    if (!Upcoming::pays_for(4 * images * y.source_size * row_elements)) return;
    const int64_t next_pixel = pixels.begin + pixels.size;
    const int64_t next_depth = depths.begin + depths.size;
    if (y.is_identity() && x.is_identity()) {
      const int64_t first = next_depth == channels ? 0 : next_depth;
      const int64_t pixel = first == 0 ? next_pixel : pixels.begin;
      ahead.add(image + (pixel * pixel_channels) + first, std::min(pixels.size, rows() - pixel),
                std::min(depths.size, channels - first), pixel_channels);
      return;
    }
    if (depths.size == 0) return;
    const int64_t begin = next_pixel + (pixels.size * depths.begin / depth());
    const int64_t end = std::min(next_pixel + (pixels.size * next_depth / depth()), rows());
    const int64_t line = ceil_div(begin, x.positions);
    const int64_t lines = ceil_div(end, x.positions) - line;
    const int64_t new_rows = std::min(y.taps, y.stride);
    const int64_t first_row = (line / y.positions * y.source_size) +
                              y.source(line % y.positions, y.taps - 1) + 1 - new_rows;
    if (x.taps == 1 && y.taps == 1) {
      for (int64_t i = 0; i < lines; ++i) {
        ahead.add(image + ((first_row + (i * y.stride)) * row_elements), x.positions, channels,
                  x.stride * pixel_channels);
      }
    } else if (channels == pixel_channels) {
      ahead.add(image + (first_row * row_elements), lines, new_rows * row_elements,
                y.stride * row_elements);
    }
  }

  /// Writes a block of one group's patch matrix, with zeros for padding.
  template <class T>
  void im2col(const Buffers& buffers, int64_t group, Range pixels, Range depths, T* block,
              int64_t pitch) const {
    const T* image = buffers.in<T>(0);
    if constexpr (std::is_same_v<T, float>) {
      if (prologue.is_recognised()) {
        prologue.copy(buffers, pixel_channels, pixels, depths, block, pitch);
        return;
      }
    }
    // Taps that are neighbours in memory are copied as one run.
    const bool joins_taps = x.dilation == 1 && channels == pixel_channels;
    const int64_t run_length = joins_taps ? x.taps * channels : channels;
    const int64_t depth_end = depths.begin + depths.size;
    for (int64_t k = depths.begin; k < depth_end;) {
      const int64_t length = std::min(depth_end - k, run_length - (k % run_length));
      const int64_t tap = k / channels;
      const int64_t first_column = ((x.origin + (tap % x.taps * x.dilation)) * pixel_channels) +
                                   (group * channels) + (k % channels);
      im2col_run(image, pixels, y.origin + (tap / x.taps * y.dilation), {first_column, length},
                 block + (k - depths.begin), pitch);
      k += length;
    }
  }

 private:
  // A first layer's runs are a few elements long, less work than calling memcpy.
  template <class T>
  static void copy_runs(const T* source, int64_t step, int64_t runs, int64_t length, T* target,
                        int64_t pitch) {
    const auto copy_in = [&]<int64_t Size>() {
      for (int64_t run = 0; run < runs; ++run, source += step, target += pitch) {
        std::memcpy(target, source, Size * sizeof(T));
        std::memcpy(target + length - Size, source + length - Size, Size * sizeof(T));
      }
    };
    if (length > 32 || length < 2) {
      for (int64_t run = 0; run < runs; ++run)
        std::memcpy(target + (run * pitch), source + (run * step), length * sizeof(T));
    } else if (length <= 4) {
      copy_in.template operator()<2>();
    } else if (length <= 8) {
      copy_in.template operator()<4>();
    } else if (length <= 16) {
      copy_in.template operator()<8>();
    } else {
      copy_in.template operator()<16>();
    }
  }

  // `run` is in elements of an image row, for the pixel at position 0.
  template <class T>
  void im2col_run(const T* image, Range pixels, int64_t first_row, Range run, T* target,
                  int64_t pitch) const {
    const int64_t row_elements = x.source_size * pixel_channels;
    const int64_t step = x.stride * pixel_channels;
    const Range whole = steps_within(run.begin, step, x.positions, row_elements - run.size + 1);
    int64_t line = pixels.begin / x.positions;
    for (int64_t column = pixels.begin % x.positions, left = pixels.size; left > 0;
         ++line, column = 0) {
      const int64_t row = first_row + (line % y.positions * y.stride);
      const int64_t readable = row >= 0 && row < y.source_size ? row_elements : 0;
      const int64_t row_start = ((line / y.positions * y.source_size) + row) * row_elements;
      for (int64_t runs = 0; column < x.positions && left > 0;
           column += runs, left -= runs, target += runs * pitch) {
        const int64_t begin = run.begin + (column * step);
        const int64_t from = std::max<int64_t>(begin, 0);
        const int64_t to = std::min(begin + run.size, readable);
        const bool is_whole = to - from == run.size;
        runs = is_whole ? std::min(left, whole.begin + whole.size - column) : 1;
        if (!is_whole) std::fill_n(target, run.size, T{0});
        if (to > from)
          copy_runs(image + row_start + from, step, runs, to - from, target + (from - begin),
                    pitch);
      }
    }
  }
};

}  // namespace tandem::cpu_backend
