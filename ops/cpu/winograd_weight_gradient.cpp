// The weight gradient by Winograd's method. A thread takes a block of tiles through both transforms
// and the products at once, so the points stay in its cache.
#include "tandem/ops/cpu/winograd.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::cpu_backend::winograd {
namespace {

constexpr int64_t points = 36;
constexpr int64_t chunk_columns = 64;

// Sums of more channel pairs than this do not fit in L2 as points.
constexpr int64_t cached_pairs = int64_t{64} * 64;

// Each share of the tiles needs sums of its own. So there are only as many as keep those about the
// size of the patches, and further threads share out the output channels.
struct Shares {
  Shares(int64_t tiles, int64_t depth, int64_t columns, int threads)
      : tiles_(tiles), columns_(columns) {
    const int64_t most = parts_for_product(
        threads, static_cast<double>(tiles * points) * static_cast<double>(depth * columns));
    tile_shares_ = std::clamp<int64_t>(2 * tiles / columns, 1, most);
    column_shares_ = std::min(most / tile_shares_, ceil_div(columns, panel_width()));
    parts = static_cast<int>(tile_shares_ * column_shares_);
  }

  Range tiles(int part) const { return piece_of(tiles_, tile_shares_, part % tile_shares_); }
  Range columns(int part) const {
    return piece_of(columns_, column_shares_, part / tile_shares_, panel_width());
  }
  int64_t tile_shares() const { return tile_shares_; }

  // Calls `body(block)` for even blocks of the part's tiles.
  void for_each_block(int part, int64_t most, const auto& body) const {
    const Range own = tiles(part);
    const int64_t blocks = ceil_div(own.size, most);
    for (int64_t index = 0; index < blocks; ++index) {
      const Range block = piece_of(own.size, blocks, index, tile_rows);
      body(Range{own.begin + block.begin, block.size});
    }
  }

  int parts;

 private:
  int64_t tiles_, columns_;
  int64_t tile_shares_, column_shares_;
};

// At each point, the patches' transpose times the upstream tiles, summed over all tiles.
class WeightGradient final : public Kernel {
 public:
  explicit WeightGradient(const KernelRequest& request)
      : method_(method_of(Form::weight_gradient)),
        image_(request.inputs[0].shape()),
        upstream_(request.inputs[1].shape()),
        tiles_(upstream_, method_.factor.side),
        shares_(tiles_.count(), image_[1], upstream_[1], request.threads),
        block_(image_[1] * upstream_[1] <= cached_pairs ? 8 * tile_rows : 20 * tile_rows),
        patch_pitch_(staging_pitch(image_[1])),
        patch_stride_(point_stride(block_ * patch_pitch_)),
        tile_stride_(point_stride(block_ * chunk_columns)),
        sum_stride_(point_stride(image_[1] * upstream_[1])),
        sum_rows_(row_offsets(image_[1], upstream_[1])),
        zeros_(std::max(image_[1], chunk_columns)) {
    const Padding2d padding = request.attrs.as<ConvAttrs>().window.padding;
    origin_ = {-padding.top, -padding.left};
    workspace_bytes =
        ((shares_.parts * part_elements()) + (shares_.tile_shares() * sum_elements())) *
        int64_t{sizeof(float)};
  }

  void run(const Buffers& buffers) const override {
    auto* staging = reinterpret_cast<float*>(buffers.workspace);
    float* sums = staging + (shares_.parts * part_elements());
    parallel_for(shares_.parts, shares_.parts, [&](int64_t, int64_t, int part) {
      shares_.for_each_block(part, block_, [&](Range block) {
        add_block(buffers, block, shares_.columns(part), block.begin == shares_.tiles(part).begin,
                  staging + (part * part_elements()),
                  sums + (part % shares_.tile_shares() * sum_elements()));
      });
    });
    parallel_for(shares_.parts, image_[1], [&](int64_t begin, int64_t end, int) {
      for (int64_t channel = begin; channel < end; ++channel)
        collect(sums, channel, buffers.out<float>());
    });
  }

 private:
  int64_t part_elements() const { return points * (patch_stride_ + tile_stride_); }
  int64_t sum_elements() const { return points * sum_stride_; }

  void add_block(const Buffers& buffers, Range block, Range columns, bool is_first, float* patches,
                 float* sums) const {
    const int64_t width = panel_width();
    float* tiles = patches + (points * patch_stride_);
    const Tiles::Squares of_image{image_, method_.factor.side, origin_};
    const Tiles::Squares of_upstream{upstream_, method_.factor.side, 0};
    for (int64_t i = 0; i < block.size; ++i) {
      tiles_.read(block.begin + i, of_image, method_.patch, buffers.in<float>(0), zeros_.data(),
                  image_[1], patches + (i * patch_pitch_), {patch_stride_, image_[1], 0});
    }
    const Range next{block.begin + block.size, block.size};
    const Upcoming next_image = tiles_.rows_of(next, of_image, buffers.in<float>(0));
    const Upcoming next_upstream = tiles_.rows_of(next, of_upstream, buffers.in<float>(1));
    for (int64_t done = 0; done < columns.size; done += chunk_columns) {
      const Range chunk{columns.begin + done, std::min(chunk_columns, columns.size - done)};
      for (int64_t i = 0; i < block.size; ++i) {
        tiles_.read(block.begin + i, of_upstream, method_.factor,
                    buffers.in<float>(1) + chunk.begin, zeros_.data(), chunk.size,
                    tiles + (i * width), {tile_stride_, width, block.size * width});
      }
      for (int64_t point = 0; point < points; ++point) {
        float* c = sums + (point * sum_stride_) + chunk.begin;
        multiply(Block<float>{image_[1],
                              chunk.size,
                              block.size,
                              {patches + (point * patch_stride_), 1, patch_pitch_},
                              tiles + (point * tile_stride_),
                              block.size * width,
                              c,
                              sum_rows_.data(),
                              {.addend = is_first ? nullptr : c},
                              nullptr,
                              done == 0 ? std::array{next_image.share(points, point),
                                                     next_upstream.share(points, point)}
                                        : std::array<Upcoming, 2>()});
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
      for (int64_t share = 0; share < shares_.tile_shares(); ++share) {
        method_.result.run(sums + (share * sum_elements()) + sum_rows_[channel] + first,
                           sum_stride_, count, filters.data(), offsets.data(),
                           {.addend = share == 0 ? nullptr : filters.data()});
      }
      copy_matrix<float>({filters.data(), 1, chunk_columns}, count, taps,
                         weight + (((first * image_[1]) + channel) * taps), image_[1] * taps);
    }
  }

  Method method_;
  Shape image_, upstream_;
  Size2d origin_;
  Tiles tiles_;
  Shares shares_;
  int64_t block_, patch_pitch_, patch_stride_, tile_stride_, sum_stride_;
  std::vector<int64_t> sum_rows_;
  std::vector<float> zeros_;
};

}  // namespace

KernelPtr prepare_weight_gradient(const KernelRequest& request) {
  return std::make_unique<WeightGradient>(request);
}

}  // namespace tandem::cpu_backend::winograd
