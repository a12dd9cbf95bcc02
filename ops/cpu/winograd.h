// Winograd's F(4x4, 3x3) (Lavin and Gray, 2015). A 6x6 patch and a 3x3 filter are each turned into
// 36 points. Their product, point by point and summed over channels, turns into 4x4 outputs, for a
// quarter of the multiplications. So a convolution is 36 matrix products between two transforms.
#pragma once

#include "tandem/ops/conv.h"
#include "tandem/ops/cpu/gemm.h"

namespace tandem::cpu_backend::winograd {

inline constexpr int patch_side = 6;
inline constexpr int tile_side = 4;
inline constexpr int filter_side = 3;
inline constexpr int points = patch_side * patch_side;

/// Every count of channels is a multiple of this, which is whole vectors on any CPU.
inline constexpr int64_t channel_multiple = 16;

/// Where the points of a run of channels go. Channels lie in runs of `panel_width()`.
struct PointLayout {
  int64_t point_stride;
  int64_t panel_stride;
};

/// From `side` x `side` pixels, row by row: a patch, a tile of an upstream gradient, or a filter.
void to_points(int side, const float* const* pixels, int64_t channels, float* target,
               PointLayout layout);

/// To `side` x `side` pixels: a tile, or a filter's gradient. Pixel i lies at `offsets[i]` in
/// `target` and in the addend, or is dropped if that is negative.
void from_points(int side, const float* source, int64_t point_stride, int64_t channels,
                 float* target, const int64_t* offsets, const Finish<float>& finish);

/// The tiles that cover a batch of channels-last images, numbered row by row.
class Tiles {
 public:
  explicit Tiles(const Shape& covered)
      : rows_(ceil_div(covered[2], tile_side)),
        columns_(ceil_div(covered[3], tile_side)),
        count_(covered[0] * rows_ * columns_) {}

  int64_t count() const { return count_; }

  /// The offsets of `Side` x `Side` pixels of `image`, from `origin` past the tile's corner. Those
  /// outside it are negative.
  template <int Side>
  std::array<int64_t, size_t{Side} * Side> offsets(int64_t tile, const Shape& image,
                                                   Size2d origin) const {
    const int64_t top = (tile / columns_ % rows_ * tile_side) + origin.height;
    const int64_t left = (tile % columns_ * tile_side) + origin.width;
    const int64_t first_row = tile / columns_ / rows_ * image[2];
    std::array<int64_t, size_t{Side} * Side> found;
    for (int64_t y = top, i = 0; y < top + Side; ++y) {
      for (int64_t x = left; x < left + Side; ++x) {
        const bool is_inside = y >= 0 && y < image[2] && x >= 0 && x < image[3];
        found[i++] = is_inside ? (((first_row + y) * image[3]) + x) * image[1] : -1;
      }
    }
    return found;
  }

  /// Transforms `channels` of those pixels of `data`, with `zeros` for the ones outside.
  template <int Side>
  void transform(int64_t tile, const float* data, const Shape& image, Size2d origin,
                 const float* zeros, int64_t channels, float* target, PointLayout layout) const {
    std::array<const float*, size_t{Side} * Side> pixels;
    std::ranges::transform(offsets<Side>(tile, image, origin), pixels.begin(),
                           [&](int64_t offset) { return offset < 0 ? zeros : data + offset; });
    to_points(Side, pixels.data(), channels, target, layout);
  }

 private:
  int64_t rows_, columns_, count_;
};

/// Whether it applies to one of the three convolution ops, and is the quicker.
bool suits(const KernelRequest& request);

/// The convolution, and the gradient of its input.
KernelPtr prepare_conv(const KernelRequest& request);
KernelPtr prepare_weight_gradient(const KernelRequest& request);

}  // namespace tandem::cpu_backend::winograd
