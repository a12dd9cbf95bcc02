#include "tandem/ops/cpu/conv/direct.h"

namespace tandem::cpu_backend::direct {
namespace {

Packing pack_filters(const Plan& plan, const Spec& weight) {
  const auto body = [plan, strides = weight.strides()](const Buffers& buffers) {
    const Patches& patches = plan.patches;
    float* target = buffers.out<float>();
    for (int64_t vector = 0; vector < plan.vectors(); ++vector) {
      const float* filters = buffers.in<float>(0) + (plan.first_channel(vector) * strides[0]);
      for (int64_t y = 0; y < patches.y.taps; ++y) {
        for (int64_t k = 0; k < patches.channels; ++k, target += patches.x.taps * plan.tile.lanes) {
          copy_matrix<float>(
              {filters + (y * strides[2]) + (k * strides[1]), strides[3], strides[0]},
              patches.x.taps, plan.tile.lanes, target, plan.tile.lanes);
        }
      }
    }
  };
  return {1, plan.vectors() * plan.filter_floats() * int64_t{sizeof(float)},
          Key('d', weight, plan.tile.lanes), make_kernel(body)};
}

// A task is one line of a block of channels. A block's filters stay in the cache through a band of
// lines, and a thread keeps to the lines that it has from the kernel before.
class DirectConv final : public LineKernel {
 public:
  DirectConv(const KernelRequest& request, const Plan& plan)
      : plan_(plan),
        epilogue_(request),
        lines_(plan.patches.images * plan.patches.y.positions),
        parts_(useful_parts(request.threads,
                            request.outputs[0].numel() * (1 + (plan.patches.depth() / 8)))),
        bands_(std::min(round_up(ceil_div(lines_, band_lines), parts_), lines_)) {
    // Blocks may not share the channels where two vectors overlap.
    const int64_t whole_vectors = plan.channels / plan.tile.lanes;
    const bool is_uneven = lines_ % parts_ != 0 && lines_ < band_lines * parts_;
    blocks_ = std::min(round_up(ceil_div(plan.vectors() * plan.filter_floats(), block_floats),
                                is_uneven ? parts_ : 1),
                       ceil_div(whole_vectors, 2));
    packing = pack_filters(plan, request.inputs[1]);
    if (whole_vectors == plan.vectors()) may_overwrite = epilogue_.overwrites(false);
  }

  void run(const Buffers& buffers) const override {
    const int64_t image_lines = plan_.patches.images * plan_.patches.y.source_size;
    share_tasks(parts_, lines_ * blocks_, [&](int64_t task, int) {
      const Range band = piece_of(lines_, bands_, ((((task / blocks_) + 1) * bands_) - 1) / lines_);
      const int64_t own = task - (band.begin * blocks_);
      Range vectors = piece_of(plan_.channels / plan_.tile.lanes, blocks_, own / band.size, 2);
      if (own / band.size == blocks_ - 1) vectors.size = plan_.vectors() - vectors.begin;
      run_vectors(buffers, band.begin + (own % band.size), image_lines, vectors);
    });
  }

  void run_line(const Buffers& buffers, int64_t line, int64_t kept_lines) const override {
    run_vectors(buffers, line, kept_lines, {0, plan_.vectors()});
  }

 private:
  static constexpr int64_t band_lines = 8;
  static constexpr int64_t block_floats = 16 << 10;

  void run_vectors(const Buffers& buffers, int64_t index, int64_t kept_lines, Range vectors) const {
    const auto& [images, y, x, pitch, depth, prologue] = plan_.patches;
    const Range rows = y.taps_inside(index % y.positions);
    const int64_t first_row =
        (index / y.positions * y.source_size) + y.source(index % y.positions, rows.begin);
    const Line line{buffers.in<float>(0),
                    rows.size == 0 ? 0 : first_row % kept_lines * x.source_size * pitch,
                    kept_lines * x.source_size * pitch,
                    buffers.in<float>(1) + (rows.begin * x.taps * depth * plan_.tile.lanes),
                    rows.size,
                    vectors,
                    buffers.out<float>(),
                    index * x.positions * plan_.channels,
                    epilogue_.in_registers<float>(buffers)};
    const int64_t begin = vectors.begin * plan_.tile.lanes;
    const Range channels{
        begin, std::min((vectors.begin + vectors.size) * plan_.tile.lanes, plan_.channels) - begin};
    std::array<int64_t, Epilogue::max_rows> offsets;
    for (int64_t start = 0; start < x.positions; start += Epilogue::max_rows) {
      const int64_t count = std::min<int64_t>(Epilogue::max_rows, x.positions - start);
      for (int64_t pixel = 0; pixel < count; pixel += tile_pixels)
        plan_.tile.run(plan_, line, {start + pixel, std::min<int64_t>(tile_pixels, count - pixel)});
      if (!epilogue_.has_rest()) continue;
      for (int64_t i = 0; i < count; ++i) offsets[i] = line.offset + ((start + i) * plan_.channels);
      epilogue_.finish(buffers, std::span(offsets).first(count), channels);
    }
  }

  Plan plan_;
  Epilogue epilogue_;
  int64_t lines_;
  int parts_;
  int64_t bands_, blocks_;
};

}  // namespace

std::unique_ptr<LineKernel> prepare_conv(const KernelRequest& request) {
  if (request.outputs[0].dtype() != f32 ||
      detail::Fusion::of(request.attrs, request.inputs.size()).prologue)
    return nullptr;
  const auto attrs = request.attrs.as<ConvAttrs>();
  const Shape& output = request.outputs[0].shape();
  Plan plan{Patches::forward(attrs, request.inputs[0].shape(), output), output[1],
            output[1] / attrs.groups};
  plan.tile = routine_for(plan);
  if (plan.tile.run == nullptr || plan.patches.depth() == 0) return nullptr;
  return std::make_unique<DirectConv>(request, plan);
}

}  // namespace tandem::cpu_backend::direct
