// The convolution and its input gradient on the GEMM core. The gradient is itself a convolution of
// the upstream gradient, with the taps reversed. With a stride it splits into phases: the pixels at
// one offset within the stride, which all see the same subset of taps.
#include <numeric>

#include "tandem/ops/cpu/conv/image_operands.h"
#include "tandem/ops/cpu/conv/patches.h"
#include "tandem/ops/cpu/reduce/channel_totals.h"

namespace tandem::cpu_backend {
namespace {

constexpr int64_t max_phases = 65536;

struct Progression {
  int64_t first, step;
  int64_t operator[](int64_t index) const { return first + (index * step); }
};

struct PhaseAxis {
  PatchAxis reads;
  Progression writes{0, 1};  // The output index of each position.
  Progression taps{0, 1};    // The weight's index of each tap.
};

struct Phase {
  PhaseAxis y, x;
  Patches patches;
  Tiling tiling;
  int64_t packed_offset;
  int64_t first_block;  // Among the blocks of rows of all phases.
};

// Splits the transpose of one axis of the forward pass.
std::vector<PhaseAxis> gradient_phases(const PatchAxis& forward) {
  const int64_t common = std::gcd(forward.stride, forward.dilation);
  std::vector<PhaseAxis> phases;
  for (int64_t offset = 0; offset < std::min(forward.stride, forward.source_size); ++offset) {
    const auto reach = [&](int64_t tap) {
      return offset - forward.origin - (tap * forward.dilation);
    };
    int64_t last = forward.taps - 1;
    while (last >= 0 && reach(last) % forward.stride != 0) --last;
    const int64_t tap_step = forward.stride / common;
    phases.push_back({{.positions = ceil_div(forward.source_size - offset, forward.stride),
                       .taps = last < 0 ? 0 : (last / tap_step) + 1,
                       .origin = reach(last) / forward.stride,
                       .stride = 1,
                       .dilation = forward.dilation / common,
                       .source_size = forward.positions},
                      {offset, forward.stride},
                      {last, -tap_step}});
  }
  return phases;
}

struct ConvPlan {
  explicit ConvPlan(const KernelRequest& request)
      : attrs(request.attrs.as<ConvAttrs>()),
        epilogue(request),
        output(request.outputs[0].shape()),
        columns(output[1] / attrs.groups),
        is_gradient(&request.op == &ops::conv2d_input_gradient) {
    const Shape& source = request.inputs[0].shape();
    const Patches forward = is_gradient ? Patches::forward(attrs, output, source)
                                        : Patches::forward(attrs, source, output);
    const auto phases_of = [&](const PatchAxis& axis) {
      return is_gradient ? gradient_phases(axis) : std::vector{PhaseAxis{axis}};
    };
    if (is_gradient && std::min(forward.y.stride, forward.y.source_size) *
                               std::min(forward.x.stride, forward.x.source_size) >
                           max_phases) {
      fail("{}: the strides are {} and {}; their product may be {}", request.op.name,
           forward.y.stride, forward.x.stride, max_phases);
    }
    for (const PhaseAxis& y : phases_of(forward.y)) {
      for (const PhaseAxis& x : phases_of(forward.x)) {
        const Patches patches =
            Patches{source[0], y.reads, x.reads, source[1], source[1] / attrs.groups}.with_prologue(
                request);
        const Tiling tiling(attrs.groups, patches.rows(), columns, patches.depth(),
                            request.threads);
        phases.push_back({y, x, patches, tiling, packed_elements, row_blocks});
        row_blocks += tiling.row_blocks();
        packed_elements += attrs.groups * tiling.packed_elements();
        if (patches.is_image()) continue;
        scratch_elements = std::max(scratch_elements, tiling.scratch_elements());
        scratch_parts = std::max(scratch_parts, tiling.parts());
      }
    }
  }

  void fill_row_offsets(const Phase& phase, Range rows, int64_t* offsets) const {
    const int64_t width = phase.x.reads.positions;
    const int64_t height = phase.y.reads.positions;
    for (int64_t row = 0, line = rows.begin / width, x = rows.begin % width; row < rows.size;
         ++line, x = 0) {
      const int64_t line_start =
          ((line / height * output[2]) + phase.y.writes[line % height]) * output[3];
      for (; x < width && row < rows.size; ++x)
        offsets[row++] = (line_start + phase.x.writes[x]) * output[1];
    }
  }

  ConvAttrs attrs;
  Epilogue epilogue;
  Shape output;
  int64_t columns;  // Output channels in one group.
  bool is_gradient;
  std::vector<Phase> phases;
  int64_t packed_elements = 0;
  int64_t row_blocks = 0;
  int64_t scratch_elements = 0;
  int scratch_parts = 0;
};

template <class T>
void pack_phase(const ConvPlan& plan, const Phase& phase, const Strides& strides,
                const Buffers& buffers, int parts) {
  const int64_t width = panel_width();
  const int64_t channels = phase.patches.channels;
  const int64_t group_stride = (plan.is_gradient ? channels : plan.columns) * strides[0];
  const int64_t depth_stride = strides[plan.is_gradient ? 0 : 1];
  const int64_t column_stride = strides[plan.is_gradient ? 1 : 0];
  const int64_t panels = phase.tiling.panels();
  parallel_each(parts, plan.attrs.groups * panels, [&](int64_t panel) {
    const int64_t column = panel % panels * width;
    const T* source = buffers.in<T>(0) + (panel / panels * group_stride) + (column * column_stride);
    T* target = buffers.out<T>() + phase.packed_offset + (panel * phase.tiling.panel_stride());
    for (int64_t y = 0; y < phase.y.reads.taps; ++y) {
      for (int64_t x = 0; x < phase.x.reads.taps; ++x, target += channels * width) {
        const T* tap = source + (phase.y.taps[y] * strides[2]) + (phase.x.taps[x] * strides[3]);
        pack_panel<T>({tap, depth_stride, column_stride}, channels, plan.columns - column, width,
                      target);
      }
    }
  });
}

template <class T>
Packing pack_weight(const ConvPlan& plan, const Spec& weight, int threads) {
  std::vector<int64_t> taps;
  for (const Phase& phase : plan.phases) {
    for (const PhaseAxis& axis : {phase.y, phase.x})
      taps.insert(taps.end(), {axis.reads.taps, axis.taps.first, axis.taps.step});
  }
  const Key layout('c', weight, plan.attrs.groups, plan.is_gradient, taps);
  const auto body = [plan, strides = weight.strides(),
                     parts = useful_parts(threads, weight.numel())](const Buffers& buffers) {
    for (const Phase& phase : plan.phases) pack_phase<T>(plan, phase, strides, buffers, parts);
  };
  return {1, plan.packed_elements * int64_t{sizeof(T)}, layout, make_kernel(body)};
}

template <class T>
class Convolution final : public ReducingKernel {
 public:
  explicit Convolution(const KernelRequest& request) : plan_(request), operands_(request) {
    workspace_bytes = plan_.scratch_parts * plan_.scratch_elements * int64_t{sizeof(T)};
    totals_ = {request, plan_.row_blocks, workspace_bytes};
    packing = pack_weight<T>(plan_, request.inputs[1], request.threads);
    may_overwrite = plan_.epilogue.overwrites(std::ranges::any_of(
        plan_.phases, [](const Phase& phase) { return phase.tiling.stores_partial_sums(); }));
  }

  void run(const Buffers& buffers) const override {
    for (const Phase& phase : plan_.phases) {
      phase.tiling.for_each_task(
          [&](const Tiling::Task& task, int part) { run_task(buffers, phase, task, part); });
    }
    totals_.finish(buffers);
  }

 private:
  void run_task(const Buffers& buffers, const Phase& phase, const Tiling::Task& task,
                int part) const {
    const Patches& patches = phase.patches;
    const int64_t group = task.product;
    const T* image = buffers.in<T>(0) + (group * patches.channels);
    std::array<int64_t, max_block_rows> row_offsets;
    plan_.fill_row_offsets(phase, task.rows, row_offsets.data());
    const auto rows = std::span(row_offsets).first(task.rows.size);
    const Range columns{(group * plan_.columns) + task.columns.begin, task.columns.size};
    const Finish<T> finish = plan_.epilogue.in_registers<T>(buffers);
    Lookahead ahead;
    const auto load_a = [&](Range depths) -> MatrixView<T> {
      ahead.restart(task.rows.size * columns.size * depths.size);
      const bool is_last = depths.begin + depths.size == patches.depth();
      if (is_last && plan_.phases.size() == 1)
        operands_.look_ahead(buffers, finish, task.rows, columns, ahead);
      patches.look_ahead(image, task.rows, depths, ahead);
      if (patches.is_image()) {
        return {image + (task.rows.begin * patches.pixel_channels) + depths.begin,
                patches.pixel_channels, 1};
      }
      T* packed = reinterpret_cast<T*>(buffers.workspace) + (part * plan_.scratch_elements);
      const int64_t pitch = packed_pitch(depths.size);
      patches.im2col(buffers, group, task.rows, depths, packed, pitch);
      return {packed, pitch, 1};
    };
    const T* b = buffers.in<T>(1) + phase.packed_offset + (group * phase.tiling.packed_elements());
    phase.tiling.run(task, load_a, b, buffers.out<T>() + (group * plan_.columns), rows.data(),
                     finish.from_column(group * plan_.columns), &ahead);
    plan_.epilogue.finish(buffers, rows, columns);
    totals_.add(buffers, phase.first_block + task.row_block, rows, columns);
  }

  ConvPlan plan_;
  ImageOperands operands_;
  ChannelTotals totals_;
};

}  // namespace

KernelPtr prepare_conv(const KernelRequest& request) {
  return visit_float(request.outputs[0].dtype(), [&]<class T>() -> KernelPtr {
    return std::make_unique<Convolution<T>>(request);
  });
}

}  // namespace tandem::cpu_backend
