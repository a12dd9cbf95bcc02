// Each thread takes a range of the last convolution's lines. Asking for a line first computes those
// that it reads, into a ring of as many lines as the window is high.
#include "tandem/ops/cpu/conv/direct.h"
#include "tandem/ops/cpu/conv/winograd.h"
#include "tandem/ops/internal/conv_chain.h"

namespace tandem {
namespace cpu_backend {
namespace {

using detail::ConvChain;

// A 1x1 convolution, as one product for each line. It sums as `prepare_conv` does.
class PointwiseLines final : public LineKernel {
 public:
  explicit PointwiseLines(const KernelRequest& request)
      : lines_(request.outputs[0].shape()[0] * request.outputs[0].shape()[2]),
        pixels_(request.outputs[0].shape()[3]),
        depth_(request.inputs[0].shape()[1]),
        columns_(request.outputs[0].shape()[1]),
        tiling_(1, pixels_, columns_, depth_, 1),
        epilogue_(request) {
    packing = prepare_conv(request)->packing;
  }

  void run(const Buffers& buffers) const override {
    for (int64_t line = 0; line < lines_; ++line) run_line(buffers, line, lines_);
  }

  void run_line(const Buffers& buffers, int64_t line, int64_t kept_lines) const override {
    const float* image = buffers.in<float>(0) + (line % kept_lines * pixels_ * depth_);
    tiling_.for_each_task([&](const Tiling::Task& task, int) {
      std::array<int64_t, max_block_rows> offsets;
      for (int64_t row = 0; row < task.rows.size; ++row)
        offsets[row] = ((line * pixels_) + task.rows.begin + row) * columns_;
      const auto load_a = [&](Range depths) {
        return MatrixView<float>{image + (task.rows.begin * depth_) + depths.begin, depth_, 1};
      };
      tiling_.run(task, load_a, buffers.in<float>(1), buffers.out<float>(), offsets.data(),
                  epilogue_.in_registers<float>(buffers));
      epilogue_.finish(buffers, std::span(offsets).first(task.rows.size), task.columns);
    });
  }

 private:
  int64_t lines_, pixels_, depth_, columns_;
  Tiling tiling_;
  Epilogue epilogue_;
};

Patches patches_of(const ConvChain::Link& link) {
  return Patches::forward(link.attrs.as<ConvAttrs>(), link.inputs[0].shape(), link.output.shape());
}

int64_t window_lines(const PatchAxis& y) { return ((y.taps - 1) * y.dilation) + 1; }

int64_t line_bytes(const Spec& image) {
  return image.shape()[1] * image.shape()[3] * int64_t{sizeof(float)};
}

// The same choice as the call's own kernel makes, so that the bits are the same.
std::unique_ptr<LineKernel> prepare_link(const ConvChain::Link& link, Settings settings) {
  const KernelRequest request{ops::conv2d, link.inputs, {&link.output, 1}, link.attrs, 1, settings};
  const auto is_f32 = [](const Spec& x) { return x.dtype() == f32 && x.numel() != 0; };
  if (!is_f32(link.inputs[0]) || !is_f32(link.inputs[1]) || !is_f32(link.output) ||
      detail::Fusion::of(link.attrs, link.inputs.size()).prologue ||
      settings.library == KernelLibrary::onednn || winograd::best_form(request))
    return nullptr;
  if (std::unique_ptr<LineKernel> kernel = direct::prepare_conv(request)) return kernel;
  if (!patches_of(link).is_image() || link.attrs.as<ConvAttrs>().groups != 1) return nullptr;
  return std::make_unique<PointwiseLines>(request);
}

const Packing& packing_of(const LineKernel& kernel) {
  return *kernel.packing;  // NOLINT(bugprone-unchecked-optional-access): each packs its weight
}

struct Stage {
  std::unique_ptr<LineKernel> kernel;
  PatchAxis y;
  int64_t kept_lines;   // Of its input.
  int64_t ring_offset;  // Of those, in a thread's workspace.
  int64_t line_bytes;   // Of its output.
  int64_t packed_offset;
  Range operands;  // Among the call's inputs.
};

std::vector<Stage> stages_of(const KernelRequest& request) {
  std::vector<Stage> stages;
  int64_t ring_offset = 0;
  int64_t packed_offset = 0;
  int64_t operand = 2;
  for (const ConvChain::Link& link : request.attrs.find<ConvChain>()->links) {
    const Patches patches = patches_of(link);
    const bool has_ring = !stages.empty();
    const Stage& stage = stages.emplace_back(
        Stage{prepare_link(link, request.settings),
              patches.y,
              has_ring ? window_lines(patches.y) : patches.images * patches.y.source_size,
              ring_offset,
              line_bytes(link.output),
              packed_offset,
              {operand, std::ssize(link.inputs) - 2}});
    if (has_ring) ring_offset += round_up(link.window_bytes(), 64);
    packed_offset += round_up(packing_of(*stage.kernel).bytes, 64);
    operand += stage.operands.size;
  }
  return stages;
}

class Chain final : public Kernel {
 public:
  explicit Chain(const KernelRequest& request)
      : stages_(stages_of(request)),
        lines_(request.outputs[0].shape()[0] * request.outputs[0].shape()[2]),
        parts_(static_cast<int>(std::min<int64_t>(request.threads, lines_))),
        tasks_(std::min(lines_, parts_ * tasks_per_part)),
        progress_offset_(
            stages_.back().ring_offset +
            round_up(request.attrs.find<ConvChain>()->links.back().window_bytes(), 64)),
        part_bytes_(progress_offset_ + round_up(std::ssize(stages_) * 8, 64)) {
    workspace_bytes = parts_ * part_bytes_;
  }

  void run(const Buffers& buffers) const override {
    const auto own = [&](int part) {
      return Buffers{buffers.inputs, buffers.outputs, buffers.workspace + (part * part_bytes_)};
    };
    for (int part = 0; part < parts_; ++part) next_lines(own(part)).back() = -1;
    share_tasks(parts_, tasks_, [&](int64_t task, int part) {
      const Range lines = piece_of(lines_, tasks_, task);
      const std::span<int64_t> next = next_lines(own(part));
      // Unless the thread goes on from its last task, its rings hold nothing of use.
      if (next.back() != lines.begin) std::ranges::fill(next, 0);
      for (next.back() = lines.begin; next.back() < lines.begin + lines.size;)
        compute(own(part), stages_.size() - 1, next.back()++);
    });
  }

 private:
  // For each stage, the first line that the thread has not computed or passed over.
  std::span<int64_t> next_lines(const Buffers& own) const {
    return {reinterpret_cast<int64_t*>(own.workspace + progress_offset_), stages_.size()};
  }

  void compute(const Buffers& own, size_t index, int64_t line) const {
    const Stage& stage = stages_[index];
    if (index > 0) {
      const PatchAxis& y = stage.y;
      const auto source = [&](int64_t offset) {
        return (line / y.positions * y.source_size) +
               std::clamp<int64_t>(y.source(line % y.positions, 0) + offset, 0, y.source_size);
      };
      int64_t& next = next_lines(own)[index - 1];
      const int64_t end = source(stage.kept_lines);
      for (next = std::max(next, source(0)); next < end;) compute(own, index - 1, next++);
    }
    std::array<const void*, detail::max_fused_inputs> inputs;
    inputs[0] = index == 0 ? own.inputs[0] : own.workspace + stage.ring_offset;
    inputs[1] = own.in<std::byte>(1) + stage.packed_offset;
    std::copy_n(own.inputs + stage.operands.begin, stage.operands.size, &inputs[2]);
    void* output = own.outputs[0];
    if (index + 1 < stages_.size()) {
      // Where the whole output would begin, for this line of it to fall in its place in the ring.
      const Stage& reader = stages_[index + 1];
      output = own.workspace + reader.ring_offset +
               (((line % reader.kept_lines) - line) * stage.line_bytes);
    }
    stage.kernel->run_line({inputs.data(), &output, nullptr}, line, stage.kept_lines);
  }

  std::vector<Stage> stages_;
  int64_t lines_;
  int parts_;
  int64_t tasks_, progress_offset_, part_bytes_;
};

KernelPtr prepare_packing(const KernelRequest& request) {
  return make_kernel([stages = stages_of(request)](const Buffers& buffers) {
    for (size_t i = 0; i < stages.size(); ++i) {
      void* target = buffers.out<std::byte>() + stages[i].packed_offset;
      packing_of(*stages[i].kernel).kernel->run({buffers.inputs + i, &target, nullptr});
    }
  });
}

}  // namespace
}  // namespace cpu_backend

using detail::ConvChain;

std::optional<int64_t> ConvChain::Link::packed_bytes() const {
  const auto kernel = cpu_backend::prepare_link(*this, settings());
  return kernel ? std::optional(round_up(cpu_backend::packing_of(*kernel).bytes, 64))
                : std::nullopt;
}

int64_t ConvChain::Link::window_bytes() const {
  using namespace cpu_backend;
  return window_lines(patches_of(*this).y) * line_bytes(inputs[0]);
}

Key ConvChain::key() const {
  Key whole;
  for (const Link& link : links) whole = Key(whole, link.attrs.key(), link.inputs);
  return whole;
}

std::string ConvChain::text() const {
  std::string text;
  for (const Link& link : links) {
    text += "\n  conv2d by " + to_string(link.inputs[1]) + " to " + to_string(link.output);
    if (link.attrs.payload) text += link.attrs.payload->text();
  }
  return text;
}

constinit const Op ops::pack_chain{
    .name = "pack_chain",
    .attribute_names = "bytes",
    .shape = [](const Signature& call) { return std::vector{Spec(u8, {call.attrs[0]})}; },
    .kernels = {cpu_backend::prepare_packing}};

constinit const Op ops::conv_chain{
    .name = "conv_chain",
    .shape =
        [](const Signature& call) {
          return std::vector{call.attrs.find<ConvChain>()->links.back().output};
        },
    .flops =
        [](const Signature& call, const Spec& /*output*/) {
          int64_t flops = 0;
          for (const auto& [attrs, inputs, output] : call.attrs.find<ConvChain>()->links)
            flops += conv2d.flops({conv2d, inputs, attrs}, output);
          return flops;
        },
    .kernels = {[](const KernelRequest& request) -> KernelPtr {
      return std::make_unique<cpu_backend::Chain>(request);
    }}};

}  // namespace tandem
