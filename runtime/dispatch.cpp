// The dispatcher, and behind it the eager executor.
#include "tandem/runtime/dispatch.h"

#include "tandem/runtime/internal/eager.h"
#include "tandem/runtime/internal/kernel_cache.h"
#include "tandem/runtime/internal/prepare.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/stream.h"

namespace tandem {

constinit const Attrs no_attrs;

namespace detail {
namespace {

constexpr size_t inline_pointers = 8;

[[gnu::noinline]] Tensor view(const Op& op, const Tensor& input, const Attrs& attrs) {
  if (input.impl().storage == Storage::traced) throw_no_values(op.name, input);
  const View result = op.view(input.spec(), attrs);
  return make_view(input, result.spec, result.offset * size_of(input.dtype()));
}

const Kernel& allocate_outputs(const PreparedCall& call, std::span<Tensor> outputs) {
  require_output_count(*call.op, call.outputs.size(), outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = allocate_tensor(call.outputs[i]);
  return *call.kernel;
}

[[gnu::noinline]] void run_any_call(const PreparedCall& call, Inputs inputs,
                                    std::span<Tensor> outputs) {
  run_kernel(call.op->name, allocate_outputs(call, outputs), inputs, outputs);
}

// For a call that `is_plain`, with up to `inline_pointers` inputs.
[[gnu::always_inline]] inline Tensor run_plain_call(const PreparedCall& call, Inputs inputs) {
  std::array<void*, inline_pointers> pointers;
#pragma GCC unroll 2
  for (size_t i = 0; i < inputs.size(); ++i) pointers[i] = values_of(call.op->name, *inputs[i]);
  Tensor output = allocate_tensor(call.first_output, call.first_output_bytes);
  ++context.counts.kernels;
  if (call.routine != nullptr) {
    call.routine(pointers.data(), output.impl().data, call.first_output.numel());
  } else {
    void* const target = output.impl().data;
    call.kernel->run({pointers.data(), &target, nullptr});
  }
  return output;
}

[[gnu::always_inline]] inline void execute_now(const Op& op, Inputs inputs, const Attrs& attrs,
                                               std::span<Tensor> outputs) {
  ++context.counts.ops;
  if (op.view != nullptr) {
    outputs[0] = view(op, *inputs[0], attrs);
    return;
  }
  const PreparedCall& call = KernelCache::find(op, inputs, attrs);
  if (call.is_plain && outputs.size() == 1 && inputs.size() <= inline_pointers) {
    outputs[0] = run_plain_call(call, inputs);
  } else {
    run_any_call(call, inputs, outputs);
  }
}

void spin_for_delay() {
  if (context.dispatch_delay.count() == 0 || context.tracer != nullptr) return;
  const auto end = std::chrono::steady_clock::now() + context.dispatch_delay;
  while (std::chrono::steady_clock::now() < end) {
  }
}

void note_event(const Op& op, Inputs inputs, const Attrs& attrs, std::span<const Tensor> outputs,
                double start) {
  const double end = context.profiler->now();
  std::vector<Spec> specs;
  for (const TensorRef input : inputs) specs.push_back(input->spec());
  for (const Tensor& output : outputs) specs.push_back(output.spec());
  const Work work = work_of({op, std::span(specs).first(inputs.size()), attrs},
                            std::span(specs).last(outputs.size()));
  context.profiler->finish(op.name, *context.scope, start, end, work);
}

[[gnu::noinline]] void dispatch_to_listeners(const Op& op, Inputs inputs, const Attrs& attrs,
                                             std::span<Tensor> outputs) {
  const bool is_profiled =
      context.profiler != nullptr && context.tracer == nullptr && op.expand == nullptr;
  const double start = is_profiled ? context.profiler->now() : 0;
  if (op.expand != nullptr) {
    const NoGrad recorded_as_one;
    op.expand(inputs, attrs, outputs);
  } else if (context.tracer != nullptr) {
    context.tracer->apply(op, inputs, attrs, outputs);
  } else {
    execute(op, inputs, attrs, outputs);
  }
  for_each_recorder([&](Recorder& recorder) { recorder.record(op, inputs, attrs, outputs); });
  if (is_profiled) note_event(op, inputs, attrs, outputs, start);
  if (context.checks_nans) require_no_nan(op, inputs, outputs);
}

// These two keep the frame of `apply_fixed` small.

[[gnu::noinline]] Tensor run_for_one_output(const PreparedCall& call, Inputs inputs) {
  Tensor output;
  run_any_call(call, inputs, {&output, 1});
  return output;
}

[[gnu::noinline]] Tensor apply_any(const Op& op, Inputs inputs, const Attrs& attrs) {
  return apply(op, inputs, attrs);
}

}  // namespace

void run_kernel(const char* name, const Kernel& kernel, Inputs inputs,
                std::span<const Tensor> outputs, std::byte* workspace) {
  Pointers room(inputs.size() + outputs.size());
  void** const pointers = room.data();
  void** next = pointers;
  for (const TensorRef input : inputs) *next++ = values_of(name, *input);
  for (const Tensor& output : outputs) *next++ = output.impl().data;
  Tensor packed;
  if (kernel.packing) {
    packed = packed_form(*inputs[kernel.packing->input], 0, *kernel.packing);
    pointers[kernel.packing->input] = packed.impl().data;
  }
  const ScopedBlock own(workspace == nullptr ? kernel.workspace_bytes : 0, outputs[0].device());
  ++context.counts.kernels;
  kernel.run({pointers, pointers + inputs.size(), workspace == nullptr ? own.data() : workspace});
}

void execute(const Op& op, Inputs inputs, const Attrs& attrs, std::span<Tensor> outputs) {
  spin_for_delay();
  if (op.view != nullptr || context.tracer != nullptr ||
      (context.stream == nullptr && context.profiler == nullptr)) {
    execute_now(op, inputs, attrs, outputs);
    return;
  }
  ++context.counts.ops;
  const Kernel& kernel = allocate_outputs(KernelCache::find(op, inputs, attrs), outputs);
  if (context.stream != nullptr) {
    context.stream->enqueue(op.name, kernel, inputs, outputs);
    return;
  }
  const auto run = [&] { run_kernel(op.name, kernel, inputs, outputs); };
  context.profiler->time_kernel(outputs[0].device(), std::ref(run));
}

void execute_in_place(const Op& op, Inputs inputs, const Attrs& attrs) {
  Profiler* profiler = context.profiler;
  const double start = profiler != nullptr ? profiler->now() : 0;
  spin_for_delay();
  ++context.counts.ops;
  const Kernel& kernel = *KernelCache::find(op, inputs, attrs).kernel;
  const auto run = [&] {
    run_kernel(op.name, kernel, inputs, {&*inputs[0], 1});
    drop_packed_forms(buffer_of(*inputs[0]));
  };
  if (profiler == nullptr) {
    run();
    return;
  }
  profiler->time_kernel(inputs[0]->device(), std::ref(run));
  note_event(op, inputs, attrs, {&*inputs[0], 1}, start);
}

}  // namespace detail

// With the count known, the loops over the inputs unroll.
template <size_t Arity>
Tensor detail::apply_fixed(const Op& op, const TensorRef* inputs, const Attrs& attrs) {
  const Inputs all(inputs, Arity);
  if (!context.has_no_listener() || op.shape == nullptr) [[unlikely]]
    return apply_any(op, all, attrs);
  ++context.counts.ops;
  const PreparedCall& call = KernelCache::find(op, all, attrs);
  return call.is_plain ? run_plain_call(call, all) : run_for_one_output(call, all);
}
template Tensor detail::apply_fixed<1>(const Op&, const TensorRef*, const Attrs&);
template Tensor detail::apply_fixed<2>(const Op&, const TensorRef*, const Attrs&);

void dispatch(const Op& op, Inputs inputs, const Attrs& attrs, std::span<Tensor> outputs) {
  if (detail::context.has_no_listener() && op.expand == nullptr) {
    detail::execute_now(op, inputs, attrs, outputs);
  } else {
    detail::dispatch_to_listeners(op, inputs, attrs, outputs);
  }
}

}  // namespace tandem
