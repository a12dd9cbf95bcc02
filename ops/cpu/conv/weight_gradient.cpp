// The weight gradient on the GEMM core: the transposed patch matrix times the upstream gradient.
// The sum runs over pixels, so both operands are packed block by block. Threads take shares of the
// pixels where the result is small, and shares of its columns where it is large.

#include "tandem/ops/cpu/conv/patches.h"

namespace tandem::cpu_backend {
namespace {

constexpr int64_t block_pixels = 192;
constexpr int64_t block_rows = 96;
constexpr int64_t block_columns = 256;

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
        parts_(parts_for_product(request.threads, static_cast<double>(result_elements()) *
                                                      static_cast<double>(patches_.rows()))),
        column_blocks_(ceil_div(columns_, block_columns)) {
    if (groups_ * column_blocks_ % parts_ != 0) {
      if (patches_.rows() > 8 * columns_) {
        // Each share has a result of its own, so it must be long.
        pixel_shares_ = parts_ * std::clamp<int64_t>(patches_.rows() / parts_ / (8 * block_pixels),
                                                     1, tasks_per_part);
      } else {
        column_blocks_ = std::min(round_up(column_blocks_, parts_), ceil_div(columns_, width_));
      }
    }
    const int64_t pixels = std::min(block_pixels, patches_.rows());
    a_elements_ = pixels * packed_pitch(block_rows);
    scratch_elements_ =
        a_elements_ + (pixels * round_up(std::min(columns_, block_columns), width_));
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
    parallel_each(parts_, ceil_div(channels_, 16), [&](int64_t block) {
      collect(partials, {block * 16, std::min<int64_t>(16, channels_ - (block * 16))},
              buffers.out<T>());
    });
  }

 private:
  int64_t result_elements() const { return patches_.depth() * channels_; }

  // `result` is [tap and input channel][output channel].
  void run_task(const Buffers& buffers, int64_t group, Range share, Range columns, T* scratch,
                T* result) const {
    const int64_t first_channel = (group * columns_) + columns.begin;
    const int64_t steps = std::max<int64_t>(ceil_div(share.size, block_pixels), 1);
    std::array<int64_t, block_rows> row_offsets;
    for (int64_t row = 0; row < block_rows; ++row) row_offsets[row] = row * channels_;
    T* panels = scratch + a_elements_;
    for (int64_t step = 0; step < steps; ++step) {
      Range pixels = piece_of(share.size, steps, step);
      pixels.begin += share.begin;
      const T* upstream = buffers.in<T>(1) + (pixels.begin * channels_) + first_channel;
      for (int64_t column = 0; column < columns.size; column += width_) {
        pack_panel<T>({upstream + column, channels_, 1}, pixels.size, columns.size - column, width_,
                      panels + (column * pixels.size));
      }
      const int64_t blocks = ceil_div(patches_.depth(), block_rows);
      const std::array upcoming{patches_.after(buffers.in<T>(0), pixels),
                                Upcoming(upstream + (pixels.size * channels_),
                                         columns.size == channels_ ? pixels.size * channels_ : 0)};
      for (int64_t row = 0; row < patches_.depth(); row += block_rows) {
        const Range rows{row, std::min(block_rows, patches_.depth() - row)};
        const int64_t pitch = packed_pitch(rows.size);
        patches_.im2col(buffers, group, pixels, rows, scratch, pitch);
        T* c = result + (row * channels_) + first_channel;
        multiply(Block<T>{.size = {rows.size, columns.size, pixels.size},
                          .a = {scratch, 1, pitch},
                          .b = {panels, pixels.size * width_},
                          .c = {c, row_offsets.data()},
                          .finish = {.addend = step == 0 ? nullptr : c},
                          .upcoming = shares_of(upcoming, blocks, row / block_rows)});
      }
    }
  }

  // Sums the shares of some output channels, and transposes them to [out][in][tap].
  void collect(const T* partials, Range outputs, T* weight) const {
    const int64_t taps = patches_.y.taps * patches_.x.taps;
    const int64_t depth = patches_.depth();
    constexpr int64_t step = 64;
    std::array<T, step * 16> sums;
    for (int64_t first = 0; first < depth; first += step) {
      const int64_t count = std::min(step, depth - first);
      sums = {};
      for (int64_t k = 0; k < count; ++k) {
        const int64_t row = ((first + k) % taps * patches_.channels) + ((first + k) / taps);
        for (int64_t share = 0; share < pixel_shares_; ++share) {
          const T* source =
              partials + (share * result_elements()) + (row * channels_) + outputs.begin;
          for (int64_t j = 0; j < outputs.size; ++j) sums[(k * 16) + j] += source[j];
        }
      }
      copy_matrix<T>({sums.data(), 1, 16}, outputs.size, count,
                     weight + (outputs.begin * depth) + first, depth);
    }
  }

  Patches patches_;
  int64_t groups_, channels_, columns_, width_;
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
