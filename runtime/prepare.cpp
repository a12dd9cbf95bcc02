#include "tandem/runtime/internal/prepare.h"

#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {

std::vector<Spec> output_specs(const Signature& call) {
  if (call.op.view != nullptr) return {call.op.view(call.inputs[0], call.attrs).spec};
  if (call.op.shape == nullptr) fail("{}: the op has no shape rule; set Op::shape", call.op.name);
  std::vector<Spec> outputs = call.op.shape(call);
  for (const Spec& output : outputs) {
    if (!output.is_dense()) {
      fail("{}: its shape rule gave {} with strides {}; outputs must be dense, as from Spec::dense",
           call.op.name, output, output.strides());
    }
  }
  return outputs;
}

void throw_output_count(const Op& op, size_t given, size_t wanted) {
  fail("{}: the op gives {} outputs, not {}; call apply<{}>", op.name, given, wanted, given);
}

Work work_of(const Signature& call, std::span<const Spec> outputs) {
  Work work;
  if (call.op.view != nullptr) return work;
  for (const std::span<const Spec> operands : {call.inputs, outputs}) {
    for (const Spec& operand : operands) {
      int64_t distinct = std::min<int64_t>(operand.numel(), 1);
      for (int axis = 0; axis < operand.rank(); ++axis)
        distinct *= operand.strides()[axis] == 0 ? 1 : operand.shape()[axis];
      work.bytes += distinct * size_of(operand.dtype());
      work.flops = std::max(work.flops, operand.numel());
    }
  }
  if (call.op.flops != nullptr) work.flops = call.op.flops(call, outputs[0]);
  return work;
}

KernelPtr prepare_kernel(const Signature& call, std::span<const Spec> outputs) {
  static const PrepareKernel prepare_elementwise = load_cpu_backend();
  const Op& op = call.op;
  PrepareKernel prepare = op.kernels[static_cast<size_t>(outputs[0].device().kind)];
  if (prepare == nullptr && op.routine != nullptr) prepare = prepare_elementwise;
  if (prepare == nullptr) fail("{}: the op has no CPU kernel; set Op::kernels", op.name);
  if (std::ranges::all_of(outputs, [](const Spec& output) { return output.numel() == 0; })) {
    return make_kernel([](const Buffers&) {});
  }
  return prepare({op, call.inputs, outputs, call.attrs, num_threads(), kernel_library(),
                  context.settings.winograd});
}

}  // namespace tandem::detail
