// The weight gradient by Winograd's method. A thread takes a block of tiles through both transforms
// and the products at once, so the points stay in its cache.
#include <cmath>

#include "tandem/ops/cpu/conv/winograd.h"

namespace tandem::cpu_backend::winograd {
namespace {

constexpr int filter_side = 3;
constexpr int64_t taps = 9;
constexpr int64_t points = 36;
constexpr int64_t chunk_columns = 64;
constexpr int64_t tile_pixels = 16;
constexpr int64_t most_block_tiles = 20 * tile_rows;

// Beyond this product of a tile's energies, its points' products could overflow.
constexpr double max_energy = 1e60;

// Sums of more channel pairs than this do not fit in L2 as points.
constexpr int64_t cached_pairs = int64_t{64} * 64;

// At each point, the patches' transpose times the upstream tiles, summed over all tiles. A tile
// that would spoil those sums is left out, and added by the plain sum to a further one for each
// tap.
class WeightGradient final : public Kernel {
 public:
  explicit WeightGradient(const KernelRequest& request)
      : method_(method_of(Form::weight_gradient)),
        image_(request.inputs[0].shape()),
        upstream_(request.inputs[1].shape()),
        tiles_(upstream_, method_.factor.side),
        reader_(request),
        block_(image_[1] * upstream_[1] <= cached_pairs ? 8 * tile_rows : most_block_tiles),
        patch_pitch_(packed_pitch(image_[1])),
        patch_stride_(packed_pitch(block_ * patch_pitch_)),
        tile_stride_(packed_pitch(block_ * chunk_columns)),
        sum_stride_(packed_pitch(image_[1] * upstream_[1])),
        sum_rows_(row_offsets(image_[1], upstream_[1])),
        zeros_(std::max(image_[1], chunk_columns)) {
    const Padding2d padding = request.attrs.as<ConvAttrs>().window.padding;
    patches_ = {image_, method_.patch.side, method_.factor.side, {-padding.top, -padding.left}};
    upstream_tiles_ = {upstream_, method_.factor.side, method_.factor.side, 0};
    // Each share of the tiles needs sums of its own. So there are only as many as keep those about
    // the size of the patches, and further threads share out the output channels.
    const int64_t most =
        parts_for_product(request.threads, static_cast<double>(tiles_.count() * points) *
                                               static_cast<double>(image_[1] * upstream_[1]));
    tile_shares_ = std::clamp<int64_t>(2 * tiles_.count() / upstream_[1], 1, most);
    column_shares_ = std::min(most / tile_shares_, ceil_div(upstream_[1], panel_width()));
    parts_ = static_cast<int>(tile_shares_ * column_shares_);
    workspace_bytes =
        (((parts_ * part_elements()) + (tile_shares_ * sum_elements())) * int64_t{sizeof(float)}) +
        parts_;
  }

  void run(const Buffers& buffers) const override {
    auto* scratch = reinterpret_cast<float*>(buffers.workspace);
    float* sums = scratch + (parts_ * part_elements());
    auto* has_plain_sums = reinterpret_cast<bool*>(sums + (tile_shares_ * sum_elements()));
    const auto sums_of = [&](int part) { return sums + (part % tile_shares_ * sum_elements()); };
    parallel_for(parts_, parts_, [&](int64_t, int64_t, int part) {
      has_plain_sums[part] = false;
      const Range own = piece_of(tiles_.count(), tile_shares_, part % tile_shares_);
      const int64_t blocks = ceil_div(own.size, block_);
      for (int64_t index = 0; index < blocks; ++index) {
        const Range block = piece_of(own.size, blocks, index, tile_rows);
        add_block(buffers, {own.begin + block.begin, block.size}, columns_of(part),
                  block.begin == 0, scratch + (part * part_elements()), sums_of(part),
                  has_plain_sums[part]);
      }
    });
    parallel_each(parts_, image_[1], [&](int64_t channel) {
      collect(sums, channel, buffers.out<float>());
      for (int part = 0; part < parts_; ++part) {
        if (has_plain_sums[part])
          collect_plain(sums_of(part), channel, columns_of(part), buffers.out<float>());
      }
    });
  }

 private:
  Range columns_of(int part) const {
    return piece_of(upstream_[1], column_shares_, part / tile_shares_, panel_width());
  }
  int64_t part_elements() const {
    return reader_.scratch_elements() + (points * (patch_stride_ + tile_stride_)) +
           (tile_pixels * (patch_pitch_ + chunk_columns));
  }
  int64_t sum_elements() const { return (points + taps) * sum_stride_; }
  int64_t plain_row(int64_t tap, int64_t channel) const {
    return ((points + tap) * sum_stride_) + sum_rows_[channel];
  }

  Square upstream_of(const Buffers& buffers, int64_t tile, Range chunk) const {
    return tiles_.square(tile, upstream_tiles_, buffers.in<float>(1) + chunk.begin, zeros_.data());
  }

  // A tile's rounding grows with the product of its two energies. Below this, it is small beside
  // any one channel's sum over all tiles, whatever the tile holds.
  double harmless_energy(std::span<const double> energies) const {
    const double ratio = std::max(1024 * static_cast<double>(tiles_.count()) /
                                      static_cast<double>(std::max(image_[1], upstream_[1])),
                                  16.0);
    std::array<double, most_block_tiles> ranked;
    double least = HUGE_VAL;
    double most = 0;
    for (size_t i = 0; i < energies.size(); ++i) {
      ranked[i] = energies[i];
      least = std::min(least, energies[i]);
      most = std::max(most, energies[i]);
    }
    if (most <= ratio * least) return most;
    const auto middle = ranked.begin() + ((energies.size() - 1) / 2);
    std::nth_element(ranked.begin(), middle, ranked.begin() + energies.size());
    return ratio * *middle;
  }

  bool is_uneven(const Square& patch, const Square& upstream, int64_t columns) const {
    return doubts_of(patch, method_.patch.side, filter_side, 1, image_[1]).outputs != 0 ||
           doubts_of(upstream, method_.factor.side, 1, 1, columns).outputs != 0;
  }

  void add_plain_sums(const Square& patch, const Square& upstream, Range chunk, float* scratch,
                      float* sums) const {
    const int64_t width = panel_width();
    const int side = method_.factor.side;
    float* panels = scratch + (tile_pixels * patch_pitch_);
    std::array<int64_t, tile_pixels> corners;
    int64_t count = 0;
    for (int64_t pixel = 0; pixel < tile_pixels; ++pixel) {
      if (upstream[pixel] == zeros_.data()) continue;
      for (int64_t column = 0; column < chunk.size; column += width)
        std::copy_n(upstream[pixel] + column, std::min(width, chunk.size - column),
                    panels + (column * tile_pixels) + (count * width));
      corners[count++] = (pixel / side * method_.patch.side) + (pixel % side);
    }
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t step = (tap / filter_side * method_.patch.side) + (tap % filter_side);
      for (int64_t i = 0; i < count; ++i)
        std::copy_n(patch[corners[i] + step], image_[1], scratch + (i * patch_pitch_));
      float* c = sums + plain_row(tap, 0) + chunk.begin;
      multiply(Block<float>{.size = {image_[1], chunk.size, count},
                            .a = {scratch, 1, patch_pitch_},
                            .b = {panels, tile_pixels * width},
                            .c = {c, sum_rows_.data()},
                            .finish = {.partial = c}});
    }
  }

  void clear_plain_sums(float* sums, Range columns) const {
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t channel = 0; channel < image_[1]; ++channel)
        std::fill_n(sums + plain_row(tap, channel) + columns.begin, columns.size, 0.F);
    }
  }

  void add_block(const Buffers& buffers, Range block, Range columns, bool is_first, float* scratch,
                 float* sums, bool& has_plain_sums) const {
    const int64_t width = panel_width();
    const auto patch_of = [&](int64_t i) {
      return reader_.read(buffers, tiles_, block.begin + i, patches_, zeros_.data(), scratch);
    };
    float* patches = scratch + reader_.scratch_elements();
    float* tiles = patches + (points * patch_stride_);
    Square nothing;
    nothing.fill(zeros_.data());
    const auto read_patch = [&](int64_t i, const Square& pixels) {
      return method_.patch.run(pixels.data(), image_[1], patches + (i * patch_pitch_),
                               {patch_stride_, image_[1], 0});
    };
    std::array<float, most_block_tiles> patch_energies;
    for (int64_t i = 0; i < block.size; ++i) {
      patch_energies[i] = read_patch(i, patch_of(i));
      if (!std::isfinite(patch_energies[i])) read_patch(i, nothing);
    }
    const Range next{block.begin + block.size, block.size};
    Lookahead ahead(points * block.size * columns.size * image_[1]);
    reader_.look_ahead(buffers, tiles_.pixels_of(next, patches_), ahead);
    ahead.add(tiles_.rows_of(next, upstream_tiles_, buffers.in<float>(1)));
    for (int64_t done = 0; done < columns.size; done += chunk_columns) {
      const Range chunk{columns.begin + done, std::min(chunk_columns, columns.size - done)};
      const auto read_tile = [&](int64_t i, const Square& pixels) {
        return method_.factor.run(pixels.data(), chunk.size, tiles + (i * width),
                                  {tile_stride_, width, block.size * width});
      };
      std::array<double, most_block_tiles> energies;
      for (int64_t i = 0; i < block.size; ++i) {
        energies[i] = static_cast<double>(patch_energies[i]) *
                      read_tile(i, upstream_of(buffers, block.begin + i, chunk));
        if (!(energies[i] < max_energy)) energies[i] = HUGE_VAL;
      }
      const double harmless =
          std::min(harmless_energy(std::span(energies).first(block.size)), max_energy);
      for (int64_t i = 0; i < block.size; ++i) {
        if (energies[i] <= harmless) continue;
        const Square patch = patch_of(i);
        const Square upstream = upstream_of(buffers, block.begin + i, chunk);
        if (energies[i] < max_energy && !is_uneven(patch, upstream, chunk.size)) continue;
        if (!std::exchange(has_plain_sums, true)) clear_plain_sums(sums, columns);
        add_plain_sums(patch, upstream, chunk, tiles + (points * tile_stride_), sums);
        read_tile(i, nothing);
      }
      for (int64_t point = 0; point < points; ++point) {
        float* c = sums + (point * sum_stride_) + chunk.begin;
        // With many channels, the points have left L2 by now.
        Lookahead own(image_[1] * chunk.size * block.size);
        own.add(
            Upcoming(patches + ((point + 1) % points * patch_stride_), block.size * patch_pitch_));
        own.add(ahead.take(ahead.lines_for(image_[1] * chunk.size * block.size)));
        multiply(
            Block<float>{.size = {image_[1], chunk.size, block.size},
                         .a = {patches + (point * patch_stride_), 1, patch_pitch_},
                         .b = {tiles + (point * tile_stride_), block.size * width,
                               tiles + ((point + 1) * tile_stride_)},
                         .c = {c, sum_rows_.data()},
                         .finish = {.addend = is_first ? nullptr : c},
                         .ahead = image_[1] * upstream_[1] > 4 * cached_pairs ? &own : &ahead});
      }
    }
  }

  // Sums the shares' filters of one input channel, and writes them as [out][in][tap].
  void collect(const float* sums, int64_t channel, float* weight) const {
    std::array<float, taps * chunk_columns> filters;
    std::array<int64_t, taps> offsets;
    for (int64_t tap = 0; tap < taps; ++tap) offsets[tap] = tap * chunk_columns;
    for (int64_t first = 0; first < upstream_[1]; first += chunk_columns) {
      const int64_t count = std::min(chunk_columns, upstream_[1] - first);
      for (int64_t share = 0; share < tile_shares_; ++share) {
        method_.result.run(sums + (share * sum_elements()) + sum_rows_[channel] + first,
                           sum_stride_, count, filters.data(), offsets.data(),
                           {.addend = share == 0 ? nullptr : filters.data()});
      }
      copy_matrix<float>({filters.data(), 1, chunk_columns}, count, taps,
                         weight + (((first * image_[1]) + channel) * taps), image_[1] * taps);
    }
  }

  void collect_plain(const float* sums, int64_t channel, Range columns, float* weight) const {
    for (int64_t column = columns.begin; column < columns.begin + columns.size; ++column) {
      for (int64_t tap = 0; tap < taps; ++tap)
        weight[(((column * image_[1]) + channel) * taps) + tap] +=
            sums[plain_row(tap, channel) + column];
    }
  }

  Method method_;
  Shape image_, upstream_;
  Tiles::Squares patches_, upstream_tiles_;
  Tiles tiles_;
  PatchReader reader_;
  int64_t tile_shares_, column_shares_;
  int parts_;
  int64_t block_, patch_pitch_, patch_stride_, tile_stride_, sum_stride_;
  std::vector<int64_t> sum_rows_;
  std::vector<float> zeros_;
};

}  // namespace

KernelPtr prepare_weight_gradient(const KernelRequest& request) {
  return std::make_unique<WeightGradient>(request);
}

}  // namespace tandem::cpu_backend::winograd
