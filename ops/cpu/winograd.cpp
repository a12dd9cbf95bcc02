// The three convolution ops by Winograd's method. A thread takes a block of tiles through both
// transforms and the products at once, so the points stay in its cache.
#include "tandem/ops/cpu/winograd.h"

#include "tandem/runtime/hash.h"

namespace tandem::cpu_backend::winograd {
namespace {

constexpr int64_t taps = int64_t{filter_side} * filter_side;
constexpr int64_t max_panel_width = 64;
constexpr int64_t chunk_columns = 64;

// Filters of more channel pairs than this do not fit in L2 as points.
constexpr int64_t cached_pairs = int64_t{64} * 64;

// An odd number of cache lines, so that the 36 streams fall in different sets.
int64_t point_stride(int64_t elements) { return staging_pitch(elements); }

std::vector<int64_t> row_offsets(int64_t rows, int64_t pitch) {
  std::vector<int64_t> offsets(rows);
  for (int64_t row = 0; row < rows; ++row) offsets[row] = row * pitch;
  return offsets;
}

// Threads share out the tiles where there are many, and otherwise the output channels.
struct Shares {
  Shares(int64_t tiles, int64_t depth, int64_t columns, int threads)
      : tiles_(tiles), columns_(columns), by_columns_(tiles < columns) {
    parts = parts_for_product(
        threads, static_cast<double>(tiles * points) * static_cast<double>(depth * columns));
    parts = static_cast<int>(
        std::min<int64_t>(parts, by_columns_ ? ceil_div(columns, panel_width()) : tiles));
  }

  Range tiles(int part) const {
    return by_columns_ ? Range{0, tiles_} : piece_of(tiles_, parts, part);
  }
  Range columns(int part) const {
    return by_columns_ ? piece_of(columns_, parts, part, panel_width()) : Range{0, columns_};
  }
  int tile_shares() const { return by_columns_ ? 1 : parts; }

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
  bool by_columns_;
};

// The input's gradient is a convolution of the upstream one, with the filters mirrored and their
// channel axes swapped.
class Convolution final : public Kernel {
 public:
  explicit Convolution(const KernelRequest& request)
      : source_(request.inputs[0].shape()),
        output_(request.outputs[0].shape()),
        epilogue_(request.attrs[0]),
        tiles_(output_),
        shares_(tiles_.count(), source_[1], output_[1], request.threads),
        block_(source_[1] * output_[1] <= cached_pairs ? 4 * tile_rows : 10 * tile_rows),
        patch_stride_(point_stride(block_ * source_[1])),
        product_stride_(point_stride(block_ * chunk_columns)),
        filter_stride_(point_stride(source_[1] * round_up(output_[1], panel_width()))),
        product_rows_(row_offsets(block_, std::min(chunk_columns, output_[1]))),
        zeros_(source_[1]) {
    const Padding2d padding = request.attrs.as<ConvAttrs>().window.padding;
    const bool is_gradient = &request.op == &ops::conv2d_input_gradient;
    origin_ = is_gradient ? Size2d(padding.top - 2, padding.left - 2)
                          : Size2d(-padding.top, -padding.left);
    workspace_bytes = shares_.parts * part_elements() * int64_t{sizeof(float)};
    packing = pack_filters(request.inputs[1], is_gradient, request.threads);
    allow_overwriting_residual(*this, request);
  }

  void run(const Buffers& buffers) const override {
    parallel_for(shares_.parts, shares_.parts, [&](int64_t, int64_t, int part) {
      float* patches = reinterpret_cast<float*>(buffers.workspace) + (part * part_elements());
      shares_.for_each_block(part, block_, [&](Range block) {
        run_block(buffers, block, shares_.columns(part), patches);
      });
    });
  }

 private:
  int64_t part_elements() const { return points * (patch_stride_ + product_stride_); }

  void run_block(const Buffers& buffers, Range block, Range columns, float* patches) const {
    const int64_t depth = source_[1];
    const int64_t width = panel_width();
    float* products = patches + (points * patch_stride_);
    for (int64_t i = 0; i < block.size; ++i) {
      tiles_.transform<patch_side>(block.begin + i, buffers.in<float>(0), source_, origin_,
                                   zeros_.data(), depth, patches + (i * depth),
                                   {patch_stride_, width});
    }
    for (int64_t done = 0; done < columns.size; done += chunk_columns) {
      const Range chunk{columns.begin + done, std::min(chunk_columns, columns.size - done)};
      for (int64_t point = 0; point < points; ++point) {
        multiply(
            Block<float>{block.size,
                         chunk.size,
                         depth,
                         {patches + (point * patch_stride_), depth, 1},
                         buffers.in<float>(1) + (point * filter_stride_) + (chunk.begin * depth),
                         depth * width,
                         products + (point * product_stride_),
                         product_rows_.data(),
                         {}});
      }
      const auto finish = Finish<float>::of(epilogue_, buffers).from_column(chunk.begin);
      for (int64_t i = 0; i < block.size; ++i) {
        from_points(tile_side, products + product_rows_[i], product_stride_, chunk.size,
                    buffers.out<float>() + chunk.begin,
                    tiles_.offsets<tile_side>(block.begin + i, output_, 0).data(), finish);
      }
    }
  }

  // For each point, the panels of a [depth,columns] matrix.
  Packing pack_filters(const Spec& weight, bool is_gradient, int threads) const {
    const int64_t depth = source_[1];
    const int64_t columns = output_[1];
    const int64_t width = panel_width();
    const auto body = [=, strides = weight.strides(), stride = filter_stride_,
                       parts = useful_parts(threads, 4 * weight.numel())](const Buffers& buffers) {
      parallel_for(parts, ceil_div(columns, width) * depth, [&](int64_t begin, int64_t end, int) {
        std::array<std::array<float, max_panel_width>, taps> staged;
        std::array<const float*, taps> pixels;
        for (int64_t tap = 0; tap < taps; ++tap)
          pixels[tap] = staged[is_gradient ? taps - 1 - tap : tap].data();
        for (int64_t row = begin; row < end; ++row) {
          for (int64_t j = 0, column = row / depth * width; j < width; ++j, ++column) {
            const float* filter = buffers.in<float>(0) +
                                  (row % depth * strides[is_gradient ? 0 : 1]) +
                                  (std::min(column, columns - 1) * strides[is_gradient ? 1 : 0]);
#pragma GCC unroll 9
            for (int64_t tap = 0; tap < taps; ++tap)
              staged[tap][j] =
                  filter[(tap / filter_side * strides[2]) + (tap % filter_side * strides[3])];
          }
          to_points(filter_side, pixels.data(), width, buffers.out<float>() + (row * width),
                    {stride, width});
        }
      });
    };
    return {1, points * filter_stride_ * int64_t{sizeof(float)},
            detail::hash_mix(weight.hash(), is_gradient ? 'W' : 'w'), make_kernel(body)};
  }

  Shape source_, output_;
  int64_t epilogue_;
  Size2d origin_;
  Tiles tiles_;
  Shares shares_;
  int64_t block_, patch_stride_, product_stride_, filter_stride_;
  std::vector<int64_t> product_rows_;
  std::vector<float> zeros_;
};

// At each point, the patches' transpose times the upstream tiles, summed over all tiles.
class WeightGradient final : public Kernel {
 public:
  explicit WeightGradient(const KernelRequest& request)
      : image_(request.inputs[0].shape()),
        upstream_(request.inputs[1].shape()),
        tiles_(upstream_),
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
    for (int64_t i = 0; i < block.size; ++i) {
      tiles_.transform<patch_side>(block.begin + i, buffers.in<float>(0), image_, origin_,
                                   zeros_.data(), image_[1], patches + (i * patch_pitch_),
                                   {patch_stride_, width});
    }
    for (int64_t done = 0; done < columns.size; done += chunk_columns) {
      const Range chunk{columns.begin + done, std::min(chunk_columns, columns.size - done)};
      for (int64_t i = 0; i < block.size; ++i) {
        tiles_.transform<tile_side>(block.begin + i, buffers.in<float>(1) + chunk.begin, upstream_,
                                    0, zeros_.data(), chunk.size, tiles + (i * width),
                                    {tile_stride_, block.size * width});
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
                              {.addend = is_first ? nullptr : c}});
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
        from_points(filter_side, sums + (share * sum_elements()) + sum_rows_[channel] + first,
                    sum_stride_, count, filters.data(), offsets.data(),
                    {.addend = share == 0 ? nullptr : filters.data()});
      }
      for (int64_t j = 0; j < count; ++j) {
        for (int64_t tap = 0; tap < taps; ++tap)
          weight[((((first + j) * image_[1]) + channel) * taps) + tap] = filters[offsets[tap] + j];
      }
    }
  }

  Shape image_, upstream_;
  Size2d origin_;
  Tiles tiles_;
  Shares shares_;
  int64_t block_, patch_pitch_, patch_stride_, tile_stride_, sum_stride_;
  std::vector<int64_t> sum_rows_;
  std::vector<float> zeros_;
};

}  // namespace

// With few tiles, reading filters four times the size costs more than the products save. So does
// computing tiles that lie mostly outside the image.
bool suits(const KernelRequest& request) {
  const auto attrs = request.attrs.as<ConvAttrs>();
  const auto is = [](Size2d size, int64_t side) {
    return size.height == side && size.width == side;
  };
  const Spec& source = request.inputs[0];
  const Spec& tiled =
      &request.op == &ops::conv2d_weight_gradient ? request.inputs[1] : request.outputs[0];
  const int64_t tiles = Tiles(tiled.shape()).count();
  return request.settings.winograd && source.dtype() == f32 && attrs.groups == 1 &&
         source.numel() != 0 && tiled.numel() != 0 && is(attrs.window.size, filter_side) &&
         is(attrs.window.stride, 1) && is(attrs.window.dilation, 1) &&
         source.shape()[1] % channel_multiple == 0 && tiled.shape()[1] % channel_multiple == 0 &&
         tiles >= 2 * tile_rows && tiled.numel() / tiled.shape()[1] >= 8 * tiles;
}

KernelPtr prepare_conv(const KernelRequest& request) {
  return std::make_unique<Convolution>(request);
}

KernelPtr prepare_weight_gradient(const KernelRequest& request) {
  return std::make_unique<WeightGradient>(request);
}

}  // namespace tandem::cpu_backend::winograd
