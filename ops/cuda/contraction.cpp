#include "tandem/ops/cuda/contraction.h"

#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/internal/epilogue.h"
#include "tandem/ops/internal/fused.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::cuda_backend {
namespace {

// The bias, shaped to broadcast against the output.
Spec along_channels(const KernelRequest& request) {
  const Spec& output = request.outputs[0];
  const int axis = resolve_axis(
      "bias", request.op.contraction.value_or(detail::Contraction()).output_channel_axis, output);
  Shape shape = Shape::filled(output.rank(), 1);
  shape[axis] = output.shape()[axis];
  return {output.dtype(), shape, output.device()};
}

}  // namespace

int64_t ContractionKernel::reserve(int64_t bytes) {
  return std::exchange(workspace_bytes, workspace_bytes + round_up(bytes, Backend::alignment));
}

void ContractionKernel::take_as(const KernelRequest& request, int input, const Spec& wanted) {
  const Spec& given = request.inputs[input];
  if (given == wanted) return;
  SharedKernel kernel = conversion(*gpu, given, wanted);
  if (request.op.contraction && input == 1) {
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

// The ReLU is always ours: the libraries' own turn NaN into 0.
void ContractionKernel::finish_with(const KernelRequest& request, int64_t steps) {
  if (steps == 0) return;
  const Spec& output = request.outputs[0];
  std::vector<Spec> inputs{output};
  Program program{
      1 + std::popcount(static_cast<uint64_t>(steps & ~Epilogue::relu)), {}, {0}, output};
  for (const detail::EpilogueStep& step : detail::epilogue_steps) {
    using enum detail::EpilogueStep::Operand;
    if ((steps & step.flag) == 0) continue;
    std::vector<int> operands{program.outputs[0]};
    if (step.operand != none) {
      operands.push_back(static_cast<int>(inputs.size()));
      const size_t input =
          epilogue_inputs_.emplace_back(detail::epilogue_input(request.attrs[0], step.flag));
      inputs.push_back(step.operand == per_channel ? along_channels(request)
                                                   : request.inputs[input]);
    }
    program.outputs[0] = program.inputs + static_cast<int>(program.steps.size());
    program.steps.push_back({step.op, std::move(operands), output.dtype()});
  }
  epilogue_ = prepare_program(*gpu, program, inputs);
}

void ContractionKernel::finish(const Buffers& buffers) const {
  if (!epilogue_) return;
  std::array<const void*, detail::epilogue_steps.size()> inputs{buffers.outputs[0]};
  for (size_t i = 0; i < epilogue_inputs_.size(); ++i)
    inputs[i + 1] = buffers.inputs[epilogue_inputs_[i]];
  epilogue_->run({inputs.data(), buffers.outputs, nullptr});
}

}  // namespace tandem::cuda_backend
