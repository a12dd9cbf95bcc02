// The convolution by Winograd's method. The input's gradient is a convolution of the upstream one,
// with the filters mirrored and their channel axes swapped.
#include "tandem/ops/cpu/conv/winograd.h"

#include <hwy/cache_control.h>

#include <bit>
#include <cmath>
#include <mutex>

#include "tandem/ops/cpu/conv/image_operands.h"
#include "tandem/ops/cpu/reduce/channel_totals.h"

namespace tandem::cpu_backend::winograd {
namespace {

constexpr int64_t block_tiles = 10 * tile_rows;

// So few threads each transform all of a few patches sooner than they pass them between cores.
constexpr int most_patch_sets = 4;

// The products of this many tiles times columns, for each point, stay in L2.
constexpr int64_t chunk_products = 48 * int64_t{64};

// Where the plain sum takes a tap of a channel, along its depth. The taps of a few channels lie
// together, because many far-apart streams would share their cache sets.
int64_t plain_depth(int64_t tap, int64_t taps, int64_t channel) {
  const int64_t within = channel % channel_multiple;
  return ((channel - within) * taps) + (tap * channel_multiple) + within;
}

// Writes the filters of `channel_multiple` columns, at one depth, as [tap][column].
void gather_filters(const float* first, const Strides& strides, int64_t filter_side,
                    bool is_gradient, float* target) {
  const int64_t taps = filter_side * filter_side;
  const int64_t run = strides[2] == filter_side * strides[3] ? taps : filter_side;
  for (int64_t tap = 0; tap < taps; tap += run) {
    copy_matrix<float>(
        {first + (tap / filter_side * strides[2]), strides[3], strides[is_gradient ? 1 : 0]}, run,
        channel_multiple, target + ((is_gradient ? taps - 1 - tap : tap) * channel_multiple),
        is_gradient ? -channel_multiple : channel_multiple);
  }
}

// Where there are many tiles, each thread takes blocks of them through both transforms and the
// products, so that the points stay in its cache. Where there are few, reading the filters is much
// of the work: the threads share out the columns, and all read every patch.
class Convolution final : public ReducingKernel {
 public:
  Convolution(const KernelRequest& request, Form form)
      : method_(method_of(form)),
        filter_side_(method_.factor.side),
        taps_(int64_t{filter_side_} * filter_side_),
        epilogue_(request),
        operands_(request),
        reader_(request),
        patches_{request.inputs[0].shape(), method_.patch.side,
                 method_.result.side * request.attrs.as<ConvAttrs>().window.stride.height, 0},
        results_{request.outputs[0].shape(), method_.result.side, method_.result.side, 0},
        tiles_(results_.image, method_.result.side),
        depth_(patches_.image[1]),
        columns_(results_.image[1]),
        width_(panel_width()),
        parts_(parts_for_product(request.threads,
                                 static_cast<double>(tiles_.count() * method_.points()) *
                                     static_cast<double>(depth_ * columns_))),
        shares_columns_(tiles_.count() <= block_tiles / 2 * parts_ &&
                        columns_ >= std::max(parts_ * width_, 2 * tiles_.count())),
        tasks_(count_tasks()),
        block_(shares_columns_ ? tiles_.count()
                               : ceil_div(ceil_div(tiles_.count(), tile_rows), tasks_) * tile_rows),
        chunk_(std::min(round_up(ceil_div(chunk_products, block_), 64), columns_)),
        patch_stride_(packed_pitch(block_ * depth_)),
        product_stride_(packed_pitch(
            std::max(block_ * chunk_, ceil_div(tile_rows * taps_ * depth_, method_.points())))),
        filter_stride_(packed_pitch(depth_ * round_up(columns_, width_))),
        product_rows_(row_offsets(block_, chunk_)),
        zeros_(depth_) {
    const Padding2d padding = request.attrs.as<ConvAttrs>().window.padding;
    const bool is_gradient = &request.op == &ops::conv2d_input_gradient;
    patches_.origin = is_gradient
                          ? Size2d(padding.top + 1 - filter_side_, padding.left + 1 - filter_side_)
                          : Size2d(-padding.top, -padding.left);
    // With so little padding, no window of the image relies on a pixel outside it to be found even.
    const int64_t reach =
        std::max({-patches_.origin.height, -patches_.origin.width,
                  results_.image[2] + patches_.origin.height + 2 - patches_.image[2],
                  results_.image[3] + patches_.origin.width + 2 - patches_.image[3]});
    if (form != Form::stride_of_two && filter_side_ == 3 && reach <= 1) ignored_ = zeros_.data();
    workspace_bytes =
        (((parts_ * part_elements()) + (patch_sets() * patch_stride_ * method_.points())) *
         int64_t{sizeof(float)}) +
        (parts_ * block_ * int64_t{sizeof(Doubts)});
    totals_ = {request, (shares_columns_ ? 1 : tasks_) * groups_in_block(), workspace_bytes};
    packing = pack_filters(request.inputs[1], is_gradient, request.threads);
    may_overwrite = epilogue_.overwrites(false);
  }

  void run(const Buffers& buffers) const override {
    const auto products = [&](int part) {
      return reinterpret_cast<float*>(buffers.workspace) + (part * part_elements());
    };
    const auto patches = [&](int part) {
      return products(parts_) + (part * method_.points() * patch_stride_);
    };
    auto* doubts = reinterpret_cast<Doubts*>(patches(patch_sets()));
    if (!shares_columns_) {
      share_tasks(parts_, tasks_, [&](int64_t task, int part) {
        const Range block = piece_of(tiles_.count(), tasks_, task, tile_rows);
        read_patches(buffers, block, patches(part), doubts + (part * block_), products(part));
        write_results(buffers, block, {0, columns_}, patches(part), doubts + (part * block_),
                      products(part));
        finish(buffers, task, block, {0, columns_});
      });
      totals_.finish(buffers);
      return;
    }
    std::array<bool, most_patch_sets> is_read{};
    if (patch_sets() != parts_) {
      parallel_for(parts_, block_, [&](int64_t begin, int64_t end, int part) {
        read_patches(buffers, {begin, end - begin}, patches(0) + (begin * depth_), doubts + begin,
                     products(part));
      });
    }
    share_tasks(parts_, tasks_, [&](int64_t task, int part) {
      const int set = part % patch_sets();
      if (patch_sets() == parts_ && !std::exchange(is_read[set], true))
        read_patches(buffers, {0, block_}, patches(set), doubts + (set * block_), products(part));
      const Range columns = piece_of(columns_, tasks_, task, width_);
      write_results(buffers, {0, block_}, columns, patches(set), doubts + (set * block_),
                    products(part));
      finish(buffers, 0, {0, block_}, columns);
    });
    totals_.finish(buffers);
  }

 private:
  int patch_sets() const { return shares_columns_ && parts_ > most_patch_sets ? 1 : parts_; }

  // Every block of tiles reads all the filters, so blocks are small only where those are.
  int64_t count_tasks() const {
    const int64_t wanted = parts_ == 1 ? 1 : tasks_per_part * parts_;
    if (shares_columns_) {
      return std::min(round_up(std::clamp<int64_t>(columns_ / 64, 1, wanted), parts_),
                      ceil_div(columns_, width_));
    }
    const bool has_small_filters = depth_ * columns_ <= 128 * int64_t{128};
    const int64_t least_tiles = (has_small_filters ? 3 : 6) * tile_rows;
    const int64_t most_tiles = has_small_filters ? 6 * tile_rows : block_tiles;
    const int64_t blocks = std::max(ceil_div(tiles_.count(), most_tiles),
                                    std::min(wanted, tiles_.count() / least_tiles));
    return std::min(round_up(blocks, parts_), ceil_div(tiles_.count(), tile_rows));
  }

  // A thread's products, and then its reader's scratch.
  int64_t part_elements() const {
    return (method_.points() * product_stride_) + reader_.scratch_elements();
  }

  Square patch_of(const Buffers& buffers, int64_t tile, float* products) const {
    return reader_.read(buffers, tiles_, tile, patches_, zeros_.data(),
                        products + (method_.points() * product_stride_));
  }

  // The packed weight holds the filters' points, their taps, and whether those are uneven.
  int64_t taps_offset() const { return method_.points() * filter_stride_; }
  int64_t unevenness_offset() const { return taps_offset() + (taps_ * filter_stride_); }

  void read_patches(const Buffers& buffers, Range block, float* patches, Doubts* doubts,
                    float* products) const {
    const bool has_uneven_filters = buffers.in<float>(1)[unevenness_offset()] != 0;
    for (int64_t i = 0; i < block.size; ++i) {
      const Square patch = patch_of(buffers, block.begin + i, products);
      const float energy = method_.patch.run(patch.data(), depth_, patches + (i * depth_),
                                             {patch_stride_, depth_, 0});
      if (has_uneven_filters || !std::isfinite(energy)) {
        doubts[i] = {.outputs = Doubts::all};
      } else {
        doubts[i] = method_.is_even(patch, depth_, energy, ignored_)
                        ? Doubts()
                        : doubts_of(patch, patches_.side, filter_side_, stride(), depth_);
      }
    }
  }

  int stride() const { return static_cast<int>(patches_.step / results_.step); }

  // Writes the doubtful outputs, as a product with their windows, which it packs in `scratch`.
  void write_plain_sums(const Buffers& buffers, Range block, Range columns, const Doubts* doubts,
                        bool of_empty, float* scratch) const {
    const int64_t depth = of_empty ? 0 : taps_ * depth_;
    const int64_t most_rows =
        std::min(method_.points() * product_stride_ / (taps_ * depth_) / tile_rows * tile_rows,
                 max_block_rows);
    std::array<int64_t, max_block_rows> offsets;
    int64_t rows = 0;
    const auto write_rows = [&] {
      const float* filters =
          buffers.in<float>(1) + taps_offset() + (columns.begin * taps_ * depth_);
      multiply(Block<float>{
          .size = {std::exchange(rows, 0), columns.size, depth},
          .a = {scratch, depth, 1},
          .b = {filters, taps_ * depth_ * width_},
          .c = {buffers.out<float>() + columns.begin, offsets.data()},
          .finish = epilogue_.in_registers<float>(buffers).from_column(columns.begin)});
    };
    const int side = method_.result.side;
    for (int64_t i = 0; i < block.size; ++i) {
      const int chosen = of_empty ? doubts[i].empty : doubts[i].outputs & ~doubts[i].empty;
      if (chosen == 0) continue;
      const Square patch = patch_of(buffers, block.begin + i, scratch);
      tiles_.for_each_pixel(block.begin + i, results_, [&](int64_t pixel, int64_t offset) {
        if (offset < 0 || ((chosen >> pixel) & 1) == 0) return;
        const int64_t corner = ((pixel / side * method_.patch.side) + (pixel % side)) * stride();
        for (int64_t tap = 0; tap < taps_ && !of_empty; ++tap) {
          const float* values =
              patch[corner + (tap / filter_side_ * method_.patch.side) + (tap % filter_side_)];
          for (int64_t k = 0; k < depth_; k += channel_multiple)
            std::copy_n(values + k, channel_multiple,
                        scratch + (rows * depth) + plain_depth(tap, taps_, k));
        }
        offsets[rows++] = offset;
        if (rows == most_rows) write_rows();
      });
    }
    if (rows != 0) write_rows();
  }

  void write_results(const Buffers& buffers, Range block, Range columns, const float* patches,
                     const Doubts* doubts, float* products) const {
    const int64_t end = columns.begin + columns.size;
    Lookahead ahead(method_.points() * block.size * columns.size * depth_);
    if (!shares_columns_) ahead.add(tiles_.rows_of(block, results_, buffers.out<float>()));
    operands_.look_ahead(buffers, epilogue_.in_registers<float>(buffers),
                         tiles_.pixels_of(block, results_), columns, ahead);
    reader_.look_ahead(buffers, tiles_.pixels_of({block.begin + block.size, block.size}, patches_),
                       ahead);
    for (int64_t column = columns.begin; column < end; column += chunk_) {
      const int64_t count = std::min(chunk_, end - column);
      for (int64_t point = 0; point < method_.points(); ++point) {
        const float* filters = buffers.in<float>(1) + (point * filter_stride_) + (column * depth_);
        multiply(Block<float>{.size = {block.size, count, depth_},
                              .a = {patches + (point * patch_stride_), depth_, 1},
                              .b = {filters, depth_ * width_, filters + filter_stride_},
                              .c = {products + (point * product_stride_), product_rows_.data()},
                              .ahead = &ahead});
      }
      const auto finish = epilogue_.in_registers<float>(buffers).from_column(column);
      for (int64_t i = 0; i < block.size; ++i) {
        std::array<int64_t, max_points> offsets;
        tiles_.for_each_pixel(block.begin + i, results_,
                              [&](int64_t pixel, int64_t offset) { offsets[pixel] = offset; });
        for (unsigned left = doubts[i].outputs; left != 0; left &= left - 1)
          offsets[std::countr_zero(left)] = -1;
        method_.result.run(products + product_rows_[i], product_stride_, count,
                           buffers.out<float>() + column, offsets.data(), finish);
      }
    }
    if (std::any_of(doubts, doubts + block.size, [](Doubts own) { return own.outputs != 0; })) {
      for (const bool of_empty : {true, false})
        write_plain_sums(buffers, block, columns, doubts, of_empty, products);
    }
  }

  // A block's tiles are finished in groups, whose pixels the epilogue takes at once.
  int64_t group_tiles() const {
    return int64_t{Epilogue::max_rows} / method_.result.side / method_.result.side;
  }
  int64_t groups_in_block() const { return ceil_div(block_, group_tiles()); }

  void finish(const Buffers& buffers, int64_t index, Range block, Range columns) const {
    if (!epilogue_.has_rest() && !totals_) return;
    for (int64_t group = 0, i = 0; group < groups_in_block(); ++group) {
      std::array<int64_t, Epilogue::max_rows> pixels;
      size_t count = 0;
      for (; i < std::min(block.size, (group + 1) * group_tiles()); ++i) {
        tiles_.for_each_pixel(block.begin + i, results_, [&](int64_t, int64_t offset) {
          if (offset >= 0) pixels[count++] = offset;
        });
      }
      const auto own = std::span(pixels).first(count);
      if (count != 0) epilogue_.finish(buffers, own, columns);
      totals_.add(buffers, (index * groups_in_block()) + group, own, columns);
    }
  }

  // For each point, the panels of a [depth,columns] matrix; then those of the plain sum's.
  Packing pack_filters(const Spec& weight, bool is_gradient, int threads) const {
    const int64_t groups = columns_ / channel_multiple;
    const bool is_large = weight.bytes() > 1 << 16;
    // Points that overflow the caches are not read in before they are written.
    const bool is_huge = taps_offset() * int64_t{sizeof(float)} > 8 << 20;
    const auto body = [=, strides = weight.strides(), taps = taps_, method = method_,
                       depth = depth_, width = width_, stride = filter_stride_,
                       taps_at = taps_offset(), unevenness_at = unevenness_offset(),
                       parts = useful_parts(threads, 4 * weight.numel())](const Buffers& buffers) {
      std::mutex mutex;
      std::array<int32_t, max_taps> largest{};
      parallel_for(parts, groups * depth, [&](int64_t begin, int64_t end, int) {
        std::array<int32_t, max_taps * channel_multiple> own_largest{};
        std::array<float, max_taps * channel_multiple> filters;
        std::array<float, max_points * channel_multiple> staged;
        std::array<const float*, max_taps> pixels;
        for (int64_t tap = 0; tap < taps; ++tap) pixels[tap] = &filters[tap * channel_multiple];
        for (int64_t group = begin / depth; group * depth < end; ++group) {
          const int64_t column = group * channel_multiple;
          const int64_t panel = column / width * depth * width;
          const float* source = buffers.in<float>(0) + (column * strides[is_gradient ? 1 : 0]);
          float* target = buffers.out<float>() + (column % width);
          for (int64_t k = std::max<int64_t>(begin - (group * depth), 0);
               k < std::min(end - (group * depth), depth); ++k) {
            gather_filters(source + (k * strides[is_gradient ? 0 : 1]), strides, method.factor.side,
                           is_gradient, filters.data());
            const PointLayout layout{stride, width, depth * width};
            if (is_huge) {
              method.factor.run(pixels.data(), channel_multiple, staged.data(),
                                {channel_multiple, channel_multiple, 0});
              method.stream_points(staged.data(), method.points(), target + panel + (k * width),
                                   layout);
            } else {
              method.factor.run(pixels.data(), channel_multiple, target + panel + (k * width),
                                layout);
            }
            method.keep_taps(filters.data(), taps,
                             target + taps_at + (taps * panel) + (plain_depth(0, taps, k) * width),
                             {channel_multiple * width, width, taps * depth * width}, is_large,
                             own_largest.data());
          }
        }
        hwy::FlushStream();
        const std::scoped_lock lock(mutex);
        for (int64_t i = 0; i < std::ssize(own_largest); ++i)
          largest[i / channel_multiple] = std::max(largest[i / channel_multiple], own_largest[i]);
      });
      buffers.out<float>()[unevenness_at] = are_uneven(std::span(largest).first(taps)) ? 1 : 0;
    };
    const Key layout('w', weight, method_.points(), is_gradient);
    return {1, (unevenness_offset() + 1) * int64_t{sizeof(float)}, layout, make_kernel(body)};
  }

  Method method_;
  int filter_side_;
  int64_t taps_;
  Epilogue epilogue_;
  ImageOperands operands_;
  PatchReader reader_;
  ChannelTotals totals_;
  Tiles::Squares patches_, results_;
  Tiles tiles_;
  int64_t depth_, columns_, width_;
  int parts_;
  bool shares_columns_;
  int64_t tasks_, block_, chunk_, patch_stride_, product_stride_, filter_stride_;
  std::vector<int64_t> product_rows_;
  std::vector<float> zeros_;
  const float* ignored_ = nullptr;
};

}  // namespace

// Filters grow as points: 1.8, 4 or 9 times. With few tiles, reading them costs more than the
// products save. So does computing tiles that lie mostly outside the image. The strided form saves
// less, so it needs more channels to pay for its transforms.
std::optional<Form> best_form(const KernelRequest& request) {
  const auto attrs = request.attrs.as<ConvAttrs>();
  const auto is = [](Size2d size, int64_t side) {
    return size.height == side && size.width == side;
  };
  const bool gives_weight = &request.op == &ops::conv2d_weight_gradient;
  const Spec& source = request.inputs[0];
  const Spec& tiled = gives_weight ? request.inputs[1] : request.outputs[0];
  if (!request.settings.winograd || source.dtype() != f32 || attrs.groups != 1 ||
      source.numel() == 0 || tiled.numel() == 0 ||
      (!is(attrs.window.size, 3) && !is(attrs.window.size, 5)) || !is(attrs.window.dilation, 1) ||
      source.shape()[1] % channel_multiple != 0 || tiled.shape()[1] % channel_multiple != 0)
    return std::nullopt;
  const auto fills = [&](int64_t least_tiles, int64_t side, double least_share) {
    const int64_t tiles = Tiles(tiled.shape(), side).count();
    const int64_t pixels = tiled.numel() / tiled.shape()[1];
    return tiles >= least_tiles &&
           static_cast<double>(pixels) >= least_share * static_cast<double>(tiles * side * side);
  };
  if (is(attrs.window.size, 5)) {
    const bool pays = !gives_weight && is(attrs.window.stride, 1) && fills(12, 2, 0.5);
    return pays ? std::optional(Form::wide_filters) : std::nullopt;
  }
  if (is(attrs.window.stride, 2) && &request.op == &ops::conv2d && source.shape()[1] >= 64 &&
      fills(32, 4, 0.8))
    return Form::stride_of_two;
  if (!is(attrs.window.stride, 1)) return std::nullopt;
  if (fills(12, 4, 0.5)) return gives_weight ? Form::weight_gradient : Form::tiles_of_four;
  return !gives_weight && fills(12, 2, 0.5) ? std::optional(Form::tiles_of_two) : std::nullopt;
}

KernelPtr prepare_conv(const KernelRequest& request, Form form) {
  return std::make_unique<Convolution>(request, form);
}

}  // namespace tandem::cpu_backend::winograd
