#include "tandem/runtime/internal/prepare.h"

#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/transfer.h"

namespace tandem::detail {

namespace {

bool is_on(std::span<const Spec> specs, Device device) {
  return std::ranges::all_of(specs, [&](const Spec& spec) { return spec.device() == device; });
}

std::vector<Spec> moved(std::span<const Spec> specs, Device device) {
  std::vector<Spec> result;
  for (const Spec& spec : specs) result.push_back(spec.on(device));
  return result;
}

}  // namespace

std::vector<Spec> output_specs(const Signature& call) {
  if (call.op.view != nullptr) return {call.op.view(call.inputs[0], call.attrs).spec};
  if (call.op.shape == nullptr) fail("{}: the op has no shape rule; set Op::shape", call.op.name);
  if (const Device device = device_of(call); !is_on(call.inputs, device))
    return output_specs({call.op, moved(call.inputs, device), call.attrs});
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
  const Op& op = call.op;
  const Device device = outputs[0].device();
  if (&op == &ops::transfer) return prepare_transfer(call.inputs[0], device);
  if (!is_on(call.inputs, device)) {
    return with_uploads(prepare_kernel({op, moved(call.inputs, device), call.attrs}, outputs),
                        call.inputs, device);
  }
  PrepareKernel prepare = op.kernels[static_cast<size_t>(device.kind)];
  if (prepare == nullptr) prepare = backend_of(device).kernel_for(op);
  if (prepare == nullptr) {
    fail("{}: the op has no kernel for {}; set Op::{}", op.name, to_string(device),
         op.elementwise && !device.is_cpu() ? "expression" : "kernels");
  }
  if (std::ranges::all_of(outputs, [](const Spec& output) { return output.numel() == 0; })) {
    return make_kernel([](const Buffers&) {});
  }
  return prepare({op, call.inputs, outputs, call.attrs, num_threads(), context.settings});
}

}  // namespace tandem::detail
