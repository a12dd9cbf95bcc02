// Winograd's method for 3x3 filters (Lavin and Gray, 2015). A square patch and a filter are each
// turned into as many points as the patch has pixels. Their product, point by point and summed over
// channels, turns into a tile of outputs. So a convolution is one matrix product for each point,
// between two transforms.
#pragma once

#include "tandem/ops/conv.h"
#include "tandem/ops/cpu/gemm.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::cpu_backend::winograd {

inline constexpr int filter_side = 3;
inline constexpr int64_t taps = int64_t{filter_side} * filter_side;
inline constexpr int max_points = 81;

/// Every count of channels is a multiple of this, which is whole vectors on any CPU.
inline constexpr int64_t channel_multiple = 16;

/// Where points go. Each one's channels lie in runs, `run_stride` apart.
struct PointLayout {
  int64_t point_stride;
  int64_t run, run_stride;
};

/// An odd number of cache lines, so that the points' streams fall in different sets.
constexpr int64_t point_stride(int64_t elements) { return staging_pitch(elements); }

inline std::vector<int64_t> row_offsets(int64_t rows, int64_t pitch) {
  std::vector<int64_t> offsets(rows);
  for (int64_t row = 0; row < rows; ++row) offsets[row] = row * pitch;
  return offsets;
}

/// Transforms a square of pixels, which are listed row by row.
struct ToPoints {
  int side;
  void (*run)(const float* const* pixels, int64_t channels, float* target, PointLayout layout);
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

  int64_t points() const { return int64_t{patch.side} * patch.side; }
};

enum class Form : uint8_t {
  tiles_of_two,     ///< F(2x2, 3x3): 16 products where the plain sum has 36.
  tiles_of_four,    ///< F(4x4, 3x3): 36 for 144.
  stride_of_two,    ///< 4x4 outputs: 81 for 144.
  weight_gradient,  ///< F(3x3, 4x4), whose second factor is a tile of the upstream gradient.
};
Method method_of(Form form);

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
    int64_t step;  ///< From one tile's square to the next.
    Size2d origin;
  };

  /// Calls `visit(i, offset)` for the square's pixels. Those outside the image get -1.
  void for_each_pixel(int64_t tile, const Squares& squares, int side, const auto& visit) const {
    const int64_t channels = squares.image[1], height = squares.image[2], width = squares.image[3];
    const int64_t line = tile / columns_;
    const int64_t top = (line % rows_ * squares.step) + squares.origin.height;
    const int64_t left = (tile % columns_ * squares.step) + squares.origin.width;
    const int64_t first_row = line / rows_ * height;
    for (int64_t y = top, i = 0; y < top + side; ++y) {
      const int64_t readable = y >= 0 && y < height ? width : 0;
      for (int64_t x = left, offset = (((first_row + y) * width) + x) * channels; x < left + side;
           ++x, offset += channels)
        visit(i++, x >= 0 && x < readable ? offset : -1);
    }
  }

  /// Transforms `channels` of the tile's square of `data`, with `zeros` for the pixels outside.
  void read(int64_t tile, const Squares& squares, ToPoints transform, const float* data,
            const float* zeros, int64_t channels, float* target, PointLayout layout) const {
    std::array<const float*, max_points> pixels;
    for_each_pixel(tile, squares, transform.side, [&](int64_t i, int64_t offset) {
      pixels[i] = offset < 0 ? zeros : data + offset;
    });
    transform.run(pixels.data(), channels, target, layout);
  }

  /// The whole rows of `data` that are new to the squares of these tiles.
  Upcoming rows_of(Range tiles, const Squares& squares, const float* data) const {
    const Shape& image = squares.image;
    if (!Upcoming::pays_for(image[0] * image[1] * image[2] * image[3])) return {};
    const auto row_after = [&](int64_t tile) {
      const int64_t lines = ceil_div(std::min(tile, count_), columns_);
      return (lines / rows_ * image[2]) + (lines % rows_ * squares.step);
    };
    const int64_t first = row_after(tiles.begin);
    const int64_t pitch = image[3] * image[1];
    return {data + (first * pitch), (row_after(tiles.begin + tiles.size) - first) * pitch};
  }

 private:
  int64_t rows_, columns_, count_;
};

/// The form that is quickest for one of the three convolution ops, unless that is the plain sum.
std::optional<Form> best_form(const KernelRequest& request);

/// The convolution, and the gradient of its input.
KernelPtr prepare_conv(const KernelRequest& request, Form form);
KernelPtr prepare_weight_gradient(const KernelRequest& request);

}  // namespace tandem::cpu_backend::winograd
