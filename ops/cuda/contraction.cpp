#include "tandem/ops/cuda/contraction.h"

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/runtime/hash.h"
#include "tandem/runtime/parallel.h"

namespace tandem::cuda_backend {

int64_t ContractionKernel::reserve(int64_t bytes) {
  return std::exchange(workspace_bytes, workspace_bytes + round_up(bytes, Backend::alignment));
}

void ContractionKernel::take_as(const KernelRequest& request, int input, const Spec& wanted) {
  const Spec& given = request.inputs[input];
  if (given == wanted) return;
  SharedKernel kernel = conversion(*gpu, given, wanted);
  if (request.op.contraction && input == 1) {
    packing = {1, wanted.bytes(), detail::hash_mix(given.hash(), wanted.hash()), std::move(kernel)};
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
  if ((steps & Epilogue::bias) != 0) {
    const int axis = resolve_axis(
        "bias", request.op.contraction.value_or(Contraction()).output_channel_axis, output);
    Shape along_channels = Shape::filled(output.rank(), 1);
    along_channels[axis] = output.shape()[axis];
    inputs.emplace_back(output.dtype(), along_channels, output.device());
    epilogue_inputs_.push_back(2);
  }
  if ((steps & Epilogue::residual) != 0) {
    inputs.push_back(output);
    epilogue_inputs_.push_back(request.inputs.size() - 1);
  }
  Program program{static_cast<int>(inputs.size()), {}, {0}, output};
  const auto then = [&](const Op& op, std::vector<int> operands) {
    operands.insert(operands.begin(), program.outputs[0]);
    program.outputs[0] = program.inputs + static_cast<int>(program.steps.size());
    program.steps.push_back({&op, std::move(operands), output.dtype()});
  };
  for (int addend = 1; addend < program.inputs; ++addend) then(ops::add, {addend});
  if ((steps & Epilogue::relu) != 0) then(ops::relu, {});
  epilogue_ = prepare_program(*gpu, program, inputs);
}

void ContractionKernel::finish(const Buffers& buffers) const {
  if (!epilogue_) return;
  std::array<const void*, 3> inputs{buffers.outputs[0]};
  for (size_t i = 0; i < epilogue_inputs_.size(); ++i)
    inputs[i + 1] = buffers.inputs[epilogue_inputs_[i]];
  epilogue_->run({inputs.data(), buffers.outputs, nullptr});
}

}  // namespace tandem::cuda_backend
