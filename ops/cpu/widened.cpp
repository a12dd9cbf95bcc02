// 16-bit matmuls, convolutions, pools and channel sums, emulated: the operands are widened into the
// workspace, the f32 kernel runs, and its results are rounded once.
#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/internal/fused.h"
#include "tandem/ops/internal/kernels.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::cpu_backend {
namespace {

// Casts by way of `rounding`.
SharedKernel conversion(const KernelRequest& like, const Spec& from, DType rounding,
                        const Spec& to) {
  Program program{1, {{&ops::cast, {0}, rounding}}, {1}, to};
  if (rounding != to.dtype()) {
    program.steps.push_back({&ops::cast, {1}, to.dtype()});
    program.outputs = {2};
  }
  return prepare_fused({ops::fused,
                        {&from, 1},
                        {&to, 1},
                        Attrs::of(FusedAttrs{&program}),
                        like.threads,
                        like.settings});
}

Packing converting_first(const SharedKernel& widen, const Spec& wide, const Packing& packing,
                         const Key& source) {
  const int64_t offset = round_up(packing.kernel->workspace_bytes, 64);
  const auto body = [=, pack = packing.kernel](const Buffers& buffers) {
    void* widened = buffers.workspace + offset;
    convert(*widen, buffers.inputs[0], widened);
    pack->run({&widened, buffers.outputs, buffers.workspace});
  };
  return {packing.input, packing.bytes, Key('h', packing.layout, source),
          make_kernel(body, offset + wide.bytes())};
}

class WidenedKernel final : public Kernel {
 public:
  WidenedKernel(const KernelRequest& request, PrepareKernel prepare)
      : inputs_(request.inputs.size()), outputs_(request.outputs.size()) {
    // A contraction's weight is rounded to the dtype of its input.
    const auto rounding = [&](size_t i) {
      return request.inputs[request.op.contraction && i == 1 ? 0 : i].dtype();
    };
    std::vector<Spec> wide;
    for (size_t i = 0; i < inputs_; ++i) {
      const Spec& input = request.inputs[i];
      const bool stays = input.dtype() == f32 && rounding(i) == f32;
      wide.push_back(stays ? input : input.dense(f32, input.shape()));
      if (stays || input.numel() == 0) continue;
      staged_[i].kernel =
          conversion(request, input, rounding(i) == input.dtype() ? f32 : rounding(i), wide[i]);
    }
    for (const Spec& output : request.outputs) {
      wide.push_back(output.dense(f32, output.shape()));
      if (output.dtype() != f32)
        staged_[wide.size() - 1].kernel = conversion(request, wide.back(), output.dtype(), output);
    }
    inner_ = prepare({request.op, std::span(wide).first(inputs_), std::span(wide).last(outputs_),
                      request.attrs, request.threads, request.settings});

    packing = inner_->packing;
    if (packing && staged_[packing->input].kernel) {
      const size_t i = packing->input;
      packing = converting_first(std::exchange(staged_[i].kernel, nullptr), wide[i], *packing,
                                 Key(request.inputs[i], rounding(i)));
    }
    workspace_bytes = inner_->workspace_bytes;
    for (size_t i = 0; i < wide.size(); ++i) {
      if (!staged_[i].kernel) continue;
      staged_[i].offset = round_up(workspace_bytes, 64);
      workspace_bytes = staged_[i].offset + wide[i].bytes();
    }
  }

  void run(const Buffers& buffers) const override {
    std::array<void*, max_operands> wide;
    for (size_t i = 0; i < inputs_ + outputs_; ++i) {
      const auto& [kernel, offset] = staged_[i];
      void* own = i < inputs_ ? const_cast<void*>(buffers.inputs[i]) : buffers.outputs[i - inputs_];
      wide[i] = kernel ? buffers.workspace + offset : own;
      if (kernel && i < inputs_) convert(*kernel, own, wide[i]);
    }
    inner_->run({wide.data(), wide.data() + inputs_, buffers.workspace});
    for (size_t i = 0; i < outputs_; ++i) {
      if (const SharedKernel& kernel = staged_[inputs_ + i].kernel)
        convert(*kernel, wide[inputs_ + i], buffers.outputs[i]);
    }
  }

 private:
  static constexpr size_t max_operands = 10;

  // An operand that the f32 kernel sees in the workspace.
  struct Staged {
    SharedKernel kernel;
    int64_t offset = 0;
  };

  size_t inputs_, outputs_;
  std::array<Staged, max_operands> staged_;  // The inputs, then the outputs.
  KernelPtr inner_;
};

}  // namespace

KernelPtr prepare_widened(const KernelRequest& request, PrepareKernel prepare) {
  const auto is_narrow = [](const Spec& x) { return compute_dtype(x.dtype()) != x.dtype(); };
  if (std::ranges::none_of(request.inputs, is_narrow)) return prepare(request);
  return std::make_unique<WidenedKernel>(request, prepare);
}

}  // namespace tandem::cpu_backend
