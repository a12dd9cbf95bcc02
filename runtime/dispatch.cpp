// The door, and behind it the eager executor.
#include "tandem/runtime/dispatch.h"

#include "tandem/runtime/internal/eager.h"
#include "tandem/runtime/internal/kernel_cache.h"
#include "tandem/runtime/internal/prepare.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem {
namespace detail {
namespace {

constexpr size_t inline_pointers = 8;

[[gnu::noinline]] void run_with_extras(const Kernel& kernel, Inputs inputs, void** pointers) {
  Tensor packed;
  if (kernel.packing) {
    packed = packed_form(*inputs[kernel.packing->input], *kernel.packing);
    pointers[kernel.packing->input] = packed.impl().data;
  }
  const ScopedBlock workspace(kernel.workspace_bytes);
  kernel.run({pointers, pointers + inputs.size(), workspace.data()});
}

// `pointers` has room for the inputs, then the outputs.
[[gnu::always_inline]] inline void run(const Op& op, const Kernel& kernel, Inputs inputs,
                                       std::span<const Tensor> outputs, void** pointers) {
  void** next = pointers;
  for (const TensorRef input : inputs) *next++ = values_of(op.name, *input);
  for (const Tensor& output : outputs) *next++ = output.impl().data;
  ++context.counts.kernels;
  if (kernel.packing || kernel.workspace_bytes != 0) {
    run_with_extras(kernel, inputs, pointers);
  } else {
    kernel.run({pointers, pointers + inputs.size(), nullptr});
  }
}

[[gnu::noinline]] void run_with_many_operands(const Op& op, const Kernel& kernel, Inputs inputs,
                                              std::span<const Tensor> outputs) {
  PoolVector<void*> pointers(inputs.size() + outputs.size());
  run(op, kernel, inputs, outputs, pointers.data());
}

[[gnu::noinline]] Tensor view(const Op& op, const Tensor& input, const Attrs& attrs) {
  if (input.impl().storage == Storage::traced) throw_no_values(op.name, input);
  const View result = op.view(input.spec(), attrs);
  return make_view(input, result.spec, result.offset * size_of(input.dtype()));
}

[[gnu::noinline]] void dispatch_to_listeners(const Op& op, Inputs inputs, const Attrs& attrs,
                                             std::span<Tensor> outputs) {
  if (op.expand != nullptr) {
    const NoGrad recorded_as_one;
    op.expand(inputs, attrs, outputs);
  } else if (context.tracer != nullptr) {
    context.tracer->apply(op, inputs, attrs, outputs);
  } else {
    execute(op, inputs, attrs, outputs);
  }
  for_each_recorder([&](Recorder& recorder) { recorder.record(op, inputs, attrs, outputs); });
}

}  // namespace

void execute(const Op& op, Inputs inputs, const Attrs& attrs, std::span<Tensor> outputs) {
  ++context.counts.ops;
  if (op.view != nullptr) {
    outputs[0] = view(op, *inputs[0], attrs);
    return;
  }
  const PreparedCall& call = KernelCache::find(op, inputs, attrs);
  require_output_count(op, call.outputs.size(), outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = allocate_tensor(call.outputs[i]);
  if (inputs.size() + outputs.size() > inline_pointers) {
    run_with_many_operands(op, *call.kernel, inputs, outputs);
    return;
  }
  std::array<void*, inline_pointers> pointers;
  run(op, *call.kernel, inputs, outputs, pointers.data());
}

void execute_in_place(const Op& op, Inputs inputs, const Attrs& attrs) {
  ++context.counts.ops;
  run_with_many_operands(op, *KernelCache::find(op, inputs, attrs).kernel, inputs,
                         {&*inputs[0], 1});
  mark_overwritten(*inputs[0]);
}

}  // namespace detail

void dispatch(const Op& op, Inputs inputs, const Attrs& attrs, std::span<Tensor> outputs) {
  using detail::context;
  if (context.newest_recorder == nullptr && context.tracer == nullptr && op.expand == nullptr) {
    detail::execute(op, inputs, attrs, outputs);
  } else {
    detail::dispatch_to_listeners(op, inputs, attrs, outputs);
  }
}

}  // namespace tandem
