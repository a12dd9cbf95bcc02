// Winograd's method for 3x3 and 5x5 filters (Lavin and Gray, 2015). A square patch and a filter are
// each turned into as many points as the patch has pixels. Their product, point by point and summed
// over channels, turns into a tile of outputs. So a convolution is one matrix product for each
// point, between two transforms.
//
// The transforms mix a whole patch, so every output is rounded in proportion to the patch's largest
// values, and not its own window's. Where those differ widely, the plain sum takes over.
#pragma once

#include "tandem/ops/cpu/conv/patches.h"

namespace tandem::cpu_backend::winograd {

inline constexpr int64_t max_taps = 25;
inline constexpr int max_points = 81;

/// Every count of channels is a multiple of this, which is whole vectors on any CPU.
inline constexpr int64_t channel_multiple = 16;

/// Where points go. Each one's channels lie in runs, `run_stride` apart. Points lie a
/// `packed_pitch` apart, so that their streams fall in different cache sets.
struct PointLayout {
  int64_t point_stride;
  int64_t run, run_stride;
};

inline std::vector<int64_t> row_offsets(int64_t rows, int64_t pitch) {
  std::vector<int64_t> offsets(rows);
  for (int64_t row = 0; row < rows; ++row) offsets[row] = row * pitch;
  return offsets;
}

/// A square of pixels, row by row.
using Square = std::array<const float*, max_points>;

/// Transforms a square. For data, but not for filters, it also gives the square's energy, which is
/// the sum of its squares, or a little more.
struct ToPoints {
  int side;
  float (*run)(const float* const* pixels, int64_t channels, float* target, PointLayout layout);
};

/// Transforms to a square. Pixel i lies at `offsets[i]` in `target` and in the epilogue's operands,
/// or is dropped if that is negative.
struct FromPoints {
  int side;
  void (*run)(const float* source, int64_t point_stride, int64_t channels, float* target,
              const int64_t* offsets, const Finish<float>& finish);
};

/// The transforms of the two factors, and of their product.
struct Method {
  ToPoints patch, factor;
  FromPoints result;
  /// A quick test that a patch of finite energy has no doubtful output. It looks at a few pixels,
  /// of which each window holds one, and passes over those that are `ignored`.
  bool (*is_even)(const Square& patch, int64_t channels, float energy, const float* ignored);
  /// Copies `channel_multiple` filters, given as [tap][channel], with their taps for points. For
  /// each tap, it raises some of that row of `largest` to the bits of the largest magnitude, in
  /// which NaN is above all. Call `hwy::FlushStream` before another thread reads the copy.
  void (*keep_taps)(const float* filters, int64_t taps, float* target, PointLayout layout,
                    bool is_large, int32_t* largest);
  /// Copies points, given as [point][channel] too, past the caches.
  void (*stream_points)(const float* points, int64_t count, float* target, PointLayout layout);

  int64_t points() const { return int64_t{patch.side} * patch.side; }
};

enum class Form : uint8_t {
  tiles_of_two,     ///< F(2x2, 3x3): 16 products where the plain sum has 36.
  tiles_of_four,    ///< F(4x4, 3x3): 36 for 144.
  stride_of_two,    ///< 4x4 outputs: 81 for 144.
  wide_filters,     ///< F(2x2, 5x5): 36 for 100.
  weight_gradient,  ///< F(3x3, 4x4), whose second factor is a tile of the upstream gradient.
};
Method method_of(Form form);

/// How much more energy than a window its patch may have. The window's result is then within about
/// 1e-4 of its size.
inline constexpr float max_energy_ratio = 128 * 128;

/// The outputs of a tile that need the plain sum, as one bit each, row by row.
struct Doubts {
  static constexpr uint16_t all = 0xffff;

  uint16_t outputs = 0;
  uint16_t empty = 0;  ///< Those of them whose window holds only zeros.
};

/// For a finite patch, whose windows have this side and lie `stride` apart.
Doubts doubts_of(const Square& patch, int side, int window, int stride, int64_t channels);

/// Whether filters whose taps reach these magnitudes, as `keep_taps` leaves them, spoil results.
bool are_uneven(std::span<const int32_t> largest);

/// The square tiles that cover a batch of channels-last images, numbered row by row.
class Tiles {
 public:
  Tiles(const Shape& covered, int64_t side)
      : rows_(ceil_div(covered[2], side)),
        columns_(ceil_div(covered[3], side)),
        count_(covered[0] * rows_ * columns_) {}

  int64_t count() const { return count_; }

  /// The square of an image that belongs to each tile.
  struct Squares {
    Shape image;
    int side;
    int64_t step;  ///< From one tile's square to the next.
    Size2d origin;
  };

  /// Calls `visit(i, offset)` for the square's pixels. Those outside the image get -1.
  void for_each_pixel(int64_t tile, const Squares& squares, const auto& visit) const {
    const int64_t channels = squares.image[1], height = squares.image[2], width = squares.image[3];
    const int64_t line = tile / columns_;
    const int64_t top = (line % rows_ * squares.step) + squares.origin.height;
    const int64_t left = (tile % columns_ * squares.step) + squares.origin.width;
    const int64_t first_row = line / rows_ * height;
    for (int64_t y = top, i = 0; y < top + squares.side; ++y) {
      const int64_t readable = y >= 0 && y < height ? width : 0;
      for (int64_t x = left, offset = (((first_row + y) * width) + x) * channels;
           x < left + squares.side; ++x, offset += channels)
        visit(i++, x >= 0 && x < readable ? offset : -1);
    }
  }

  /// The tile's square of `data`, with `zeros` for the pixels outside.
  Square square(int64_t tile, const Squares& squares, const float* data, const float* zeros) const {
    Square pixels;
    for_each_pixel(tile, squares, [&](int64_t i, int64_t offset) {
      pixels[i] = offset < 0 ? zeros : data + offset;
    });
    return pixels;
  }

  /// The pixels of the whole rows that are new to the squares of these tiles, if the image is
  /// large.
  Range pixels_of(Range tiles, const Squares& squares) const {
    const Shape& image = squares.image;
    if (!Upcoming::pays_for(image[0] * image[1] * image[2] * image[3])) return {};
    const auto row_after = [&](int64_t tile) {
      const int64_t lines = ceil_div(std::min(tile, count_), columns_);
      return (lines / rows_ * image[2]) + (lines % rows_ * squares.step);
    };
    const int64_t first = row_after(tiles.begin);
    return {first * image[3], (row_after(tiles.begin + tiles.size) - first) * image[3]};
  }

  /// Those rows of `data`.
  Upcoming rows_of(Range tiles, const Squares& squares, const float* data) const {
    const Range pixels = pixels_of(tiles, squares);
    return {data + (pixels.begin * squares.image[1]), pixels.size * squares.image[1]};
  }

 private:
  int64_t rows_, columns_, count_;
};

/// Gives the patches of a call's image, through its prologue if it has one.
class PatchReader {
 public:
  explicit PatchReader(const KernelRequest& request)
      : prologue_(Prologue::of({request.op, request.inputs, request.attrs})),
        channels_(request.inputs[0].shape()[1]),
        pitch_(pixel_pitch(request.inputs[0])) {}

  /// Of the scratch memory that a patch then lies in.
  int64_t scratch_elements() const {
    return prologue_.is_recognised() ? max_points * channels_ : 0;
  }

  Square read(const Buffers& buffers, const Tiles& tiles, int64_t tile,
              const Tiles::Squares& squares, const float* zeros, float* scratch) const {
    const float* image = buffers.in<float>(0);
    Square pixels = tiles.square(tile, squares, image, zeros);
    for (int64_t y = 0; y < squares.side && prologue_.is_recognised(); ++y) {
      const std::span row(&pixels[y * squares.side], squares.side);
      const auto first = std::ranges::find_if(row, [&](const float* own) { return own != zeros; });
      const auto last = std::find(first, row.end(), zeros);
      if (first == last) continue;
      prologue_.copy(buffers, pitch_, {(*first - image) / channels_, last - first}, {0, channels_},
                     scratch, channels_);
      for (auto own = first; own != last; ++own, scratch += channels_) *own = scratch;
    }
    return pixels;
  }

  /// Adds these pixels of the image.
  void look_ahead(const Buffers& buffers, Range pixels, Lookahead& ahead) const {
    ahead.add(buffers.in<float>(0) + (pixels.begin * pitch_), pixels.size, channels_, pitch_);
  }

 private:
  Prologue prologue_;
  int64_t channels_, pitch_;
};

/// The form that is quickest for one of the three convolution ops, unless that is the plain sum.
std::optional<Form> best_form(const KernelRequest& request);

/// The convolution, and the gradient of its input.
KernelPtr prepare_conv(const KernelRequest& request, Form form);
KernelPtr prepare_weight_gradient(const KernelRequest& request);

}  // namespace tandem::cpu_backend::winograd
