// The weight gradient on the GEMM core: the transposed patch matrix times the upstream gradient.
// The sum runs over pixels, so both operands are packed block by block. Threads take shares of the
// pixels where the result is small, and shares of its columns where it is large.

#include "tandem/ops/cpu/conv/patches.h"

namespace tandem::cpu_backend {
namespace {

constexpr int64_t block_rows = 128;
constexpr int64_t block_columns = 256;
constexpr int64_t collected_side = 64;

template <class T>
void pack_panels(const T* source, int64_t pitch, int64_t rows, int64_t columns, T* panels,
                 int64_t panel_stride) {
  const int64_t width = panel_width();
  int64_t column = 0;
  if constexpr (std::is_same_v<T, float>) {
    column = columns / width * width;
    pack_whole_panels(source, pitch, rows, column / width, panels, panel_stride);
  }
  for (; column < columns; column += width) {
    pack_panel<T>({source + column, pitch, 1}, rows, columns - column, width,
                  panels + (column / width * panel_stride));
  }
}

template <class T>
class WeightGradient final : public Kernel {
 public:
  explicit WeightGradient(const KernelRequest& request)
      : patches_(Patches::forward(request.attrs.as<ConvAttrs>(), request.inputs[0].shape(),
                                  request.inputs[1].shape())
                     .with_prologue(request)),
        groups_(request.attrs.as<ConvAttrs>().groups),
        channels_(request.outputs[0].shape()[0]),
        columns_(channels_ / groups_),
        width_(panel_width()),
        block_pixels_(columns_ > block_columns / 2 ? 128 : 192),
        parts_(parts_for_product(request.threads, static_cast<double>(result_elements()) *
                                                      static_cast<double>(patches_.rows()))),
        column_blocks_(ceil_div(columns_, block_columns)) {
    if (groups_ * column_blocks_ % parts_ != 0) {
      if (patches_.rows() > 8 * columns_) {
        // Each share has a result of its own, so it must be long.
        pixel_shares_ = parts_ * std::clamp<int64_t>(patches_.rows() / parts_ / (8 * block_pixels_),
                                                     1, tasks_per_part);
      } else {
        column_blocks_ = std::min(round_up(column_blocks_, parts_), ceil_div(columns_, width_));
      }
    }
    const int64_t pixels = std::min(block_pixels_, patches_.rows());
    a_elements_ = pixels * packed_pitch(block_rows);
    scratch_elements_ =
        a_elements_ + ((pixels | 1) * round_up(std::min(columns_, block_columns), width_));
    workspace_bytes =
        ((parts_ * scratch_elements_) + (pixel_shares_ * result_elements())) * int64_t{sizeof(T)};
  }

  void run(const Buffers& buffers) const override {
    T* scratch = reinterpret_cast<T*>(buffers.workspace);
    T* partials = scratch + (parts_ * scratch_elements_);
    const int64_t tasks_per_share = groups_ * column_blocks_;
    share_tasks(parts_, pixel_shares_ * tasks_per_share, [&](int64_t task, int part) {
      const int64_t share = task / tasks_per_share;
      run_task(buffers, task % tasks_per_share / column_blocks_,
               piece_of(patches_.rows(), pixel_shares_, share),
               piece_of(columns_, column_blocks_, task % column_blocks_, width_),
               scratch + (part * scratch_elements_), partials + (share * result_elements()));
    });
    if (!needs_collecting()) return;
    const int64_t strips = ceil_div(channels_, collected_side);
    const int64_t taps = patches_.y.taps * patches_.x.taps;
    const int64_t inputs = std::max<int64_t>(collected_side / taps, 1);
    parallel_each(parts_, strips * ceil_div(patches_.channels, inputs), [&](int64_t block) {
      const int64_t input = block / strips * inputs;
      const int64_t output = block % strips * collected_side;
      collect(partials, {input, std::min(inputs, patches_.channels - input)},
              {output, std::min(collected_side, channels_ - output)}, buffers.out<T>());
    });
  }

 private:
  int64_t result_elements() const { return patches_.depth() * channels_; }

  // Otherwise a block is transposed into the output as it is finished, while it is in the cache.
  bool needs_collecting() const {
    return pixel_shares_ > 1 || patches_.y.taps * patches_.x.taps > 1;
  }

  // `result` is [tap and input channel][output channel].
  void run_task(const Buffers& buffers, int64_t group, Range share, Range columns, T* scratch,
                T* result) const {
    const int64_t first_channel = (group * columns_) + columns.begin;
    const int64_t steps = std::max<int64_t>(ceil_div(share.size, block_pixels_), 1);
    std::array<int64_t, block_rows> row_offsets;
    for (int64_t row = 0; row < block_rows; ++row) row_offsets[row] = row * channels_;
    T* panels = scratch + a_elements_;
    const int64_t blocks = ceil_div(patches_.depth(), block_rows);
    for (int64_t step = 0; step < steps; ++step) {
      Range pixels = piece_of(share.size, steps, step, 16);
      pixels.begin += share.begin;
      const T* upstream = buffers.in<T>(1) + (pixels.begin * channels_) + first_channel;
      // Panels that lay a power of two apart would share their cache sets.
      const int64_t panel_stride = (pixels.size | 1) * width_;
      pack_panels<T>(upstream, channels_, pixels.size, columns.size, panels, panel_stride);
      const int64_t next = std::min(pixels.size, patches_.rows() - pixels.begin - pixels.size);
      for (int64_t block = 0; block < blocks; ++block) {
        const Range rows = piece_of(patches_.depth(), blocks, block, 16);
        const int64_t pitch = packed_pitch(rows.size);
        patches_.im2col(buffers, group, pixels, rows, scratch, pitch);
        Lookahead ahead(rows.size * columns.size * pixels.size);
        const Range own = piece_of(next, blocks, block);
        ahead.add(upstream + ((pixels.size + own.begin) * channels_), own.size, columns.size,
                  channels_);
        patches_.look_ahead(buffers.in<T>(0) + (group * patches_.channels), pixels, rows, ahead);
        T* c = result + (rows.begin * channels_) + first_channel;
        multiply(Block<T>{.size = {rows.size, columns.size, pixels.size},
                          .a = {scratch, 1, pitch},
                          .b = {panels, panel_stride},
                          .c = {c, row_offsets.data()},
                          .finish = {.addend = step == 0 ? nullptr : c},
                          .ahead = &ahead});
        if (step + 1 == steps && !needs_collecting()) {
          copy_matrix<T>({c, 1, channels_}, columns.size, rows.size,
                         buffers.out<T>() + (first_channel * patches_.depth()) + rows.begin,
                         patches_.depth());
        }
      }
    }
  }

  // Sums the shares of some channels, and transposes them to [out][in][tap].
  void collect(const T* partials, Range inputs, Range outputs, T* weight) const {
    const int64_t taps = patches_.y.taps * patches_.x.taps;
    std::array<T, collected_side * collected_side> sums;
    weight += (outputs.begin * patches_.depth()) + (inputs.begin * taps);
    int64_t count = 0;
    const auto write = [&] {
      copy_matrix<T>({sums.data(), 1, collected_side}, outputs.size, count, weight,
                     patches_.depth());
      weight += std::exchange(count, 0);
    };
    for (int64_t input = inputs.begin; input < inputs.begin + inputs.size; ++input) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        const T* source =
            partials + (((tap * patches_.channels) + input) * channels_) + outputs.begin;
        T* row = &sums[count * collected_side];
        std::copy_n(source, outputs.size, row);
        for (int64_t share = 1; share < pixel_shares_; ++share) {
          source += result_elements();
          for (int64_t j = 0; j < outputs.size; ++j) row[j] += source[j];
        }
        if (++count == collected_side) write();
      }
    }
    write();
  }

  Patches patches_;
  int64_t groups_, channels_, columns_, width_;
  int64_t block_pixels_;  // Their gradient, its panels and the next pixels' gradient fit in L2.
  int parts_;
  int64_t column_blocks_;
  int64_t pixel_shares_ = 1;
  int64_t a_elements_, scratch_elements_;
};

}  // namespace

KernelPtr prepare_conv_weight_gradient(const KernelRequest& request) {
  return visit_float(request.outputs[0].dtype(), [&]<class T>() -> KernelPtr {
    return std::make_unique<WeightGradient<T>>(request);
  });
}

}  // namespace tandem::cpu_backend
