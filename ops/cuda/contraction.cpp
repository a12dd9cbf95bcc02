#include "tandem/ops/cuda/contraction.h"

namespace tandem::cuda_backend {

int64_t ContractionKernel::reserve(int64_t bytes) {
  return std::exchange(workspace_bytes, workspace_bytes + round_up(bytes, Accelerator::alignment));
}

void ContractionKernel::take_as(const KernelRequest& request, int input, const Spec& wanted) {
  const Spec& given = request.inputs[input];
  if (given == wanted) return;
  SharedKernel kernel = conversion(*gpu, given, wanted);
  if (request.op.traits.channel_axis && input == 1) {
    packing = {1, wanted.bytes(), Key(given, wanted), std::move(kernel)};
  } else {
    conversions_[input] = std::move(kernel);
    offsets_[input] = reserve(wanted.bytes());
  }
}

const void* ContractionKernel::operand(const Buffers& buffers, int input) const {
  if (!conversions_[input]) return buffers.inputs[input];
  convert(*conversions_[input], buffers.inputs[input], buffers.workspace + offsets_[input]);
  return buffers.workspace + offsets_[input];
}

void ContractionKernel::finish_with(const detail::StepMatcher& steps) {
  inputs_ = steps.inputs().size();
  if (const std::optional<detail::Program> rest = steps.rest())
    epilogue_ = prepare_program(*gpu, *rest, steps.inputs());
}

void ContractionKernel::finish(const Buffers& buffers) const {
  if (!epilogue_) return;
  std::array<const void*, detail::max_fused_inputs> inputs{buffers.outputs[0]};
  std::copy(buffers.inputs + 1, buffers.inputs + inputs_, inputs.begin() + 1);
  epilogue_->run({inputs.data(), buffers.outputs, nullptr});
}

}  // namespace tandem::cuda_backend
