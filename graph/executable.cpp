#include "tandem/graph/internal/executable.h"

#include "tandem/graph/passes/passes.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/stream.h"
#include "tandem/runtime/internal/transfer.h"
#include "tandem/runtime/undo_log.h"

namespace tandem::detail {
namespace {

// A Variable keeps no part of a larger buffer. Were that copied at the call's end, it could run out
// of memory after other Variables had been overwritten.
void copy_assigned_parts(Graph& graph) {
  // Of the buffer that a node's output is in.
  std::vector<int64_t> whole_bytes(graph.values.size());
  for (const Node& node : graph.nodes) {
    for (const ValueId output : node.outputs) {
      whole_bytes[output] =
          node.op->view != nullptr ? whole_bytes[node.inputs[0]] : graph.values[output].bytes();
    }
  }
  for (Graph::Capture& capture : graph.variables) {
    const Spec spec = graph.values[capture.final];
    if (whole_bytes[capture.final] <= spec.bytes()) continue;
    graph.nodes.push_back(
        {&ops::copy, spec.memory_order(), {capture.final}, {graph.add_value(spec)}});
    capture.final = graph.nodes.back().outputs[0];
  }
}

void list_tensors(Schedule& schedule, bool is_planned) {
  std::vector<Schedule::Buffer>& buffers = schedule.buffers;
  for (BufferId id = 0; id < std::ssize(buffers); ++id) {
    if (buffers[id].last < 0 || (buffers[id].home == Home::arena && is_planned)) continue;
    schedule.tensors.push_back(id);
    if (buffers[id].home < Home::result) ++schedule.input_count;
  }
  std::ranges::stable_sort(schedule.tensors, {}, [&](BufferId id) { return buffers[id].home; });
  for (int slot = 0; const BufferId id : schedule.tensors) buffers[id].slot = slot++;
}

Schedule compile(Graph graph, const TraceOptions& options) {
  passes::place_on_one_device(graph);
  copy_assigned_parts(graph);
  passes::optimise(graph, options);
  const Override generates_code(context.generates_code, options.generate_code);
  Schedule schedule = lower(graph, options);
  if (options.reuse_in_place) reuse_in_place(schedule);
  list_tensors(schedule, options.plan_memory);
  return schedule;
}

}  // namespace

// One call's tensors, by slot. It holds those that it makes or uploads, and only points at the
// other inputs.
class Executable::Frame : Pinned {
 public:
  Frame(const Executable& owner, std::span<const Tensor> arguments)
      : owner_(&owner),
        arguments_(arguments),
        room_(2 * owner.schedule_.tensors.size()),
        held(reinterpret_cast<Tensor*>(room_.data()), owner.schedule_.tensors.size()),
        pointers(reinterpret_cast<void**>(held.data() + held.size())) {
    std::uninitialized_default_construct(held.begin(), held.end());
  }
  ~Frame() { std::destroy(held.begin(), held.end()); }

  const Tensor& tensor(BufferId id) const {
    const int slot = owner_->schedule_.buffers[id].slot;
    return held[slot].defined() ? held[slot] : given(owner_->sources_[slot]);
  }

  /// Finds the inputs' memory, after uploading any that is on the CPU if the graph is not.
  void fetch_inputs() {
    const Device device = owner_->schedule_.device;
    void** pointer = pointers;
    for (const Source& source : owner_->sources_) {
      const Tensor* input = &given(source);
      if (input->device() != device) input = &(held[pointer - pointers] = copy_to(*input, device));
      *pointer++ = values_of("trace", *input);
    }
  }

  /// Gives an output its memory, unless it is to overwrite some.
  void* allocate(size_t slot, const Spec& spec) {
    if (!held[slot].defined()) held[slot] = allocate_tensor(spec);
    return pointers[slot] = held[slot].impl().data;
  }

 private:
  const Tensor& given(const Source& source) const {
    if (source.home == Home::argument) return arguments_[source.index];
    return source.home == Home::prelude ? owner_->prelude_.value(source.index) : *source.tensor;
  }

  const Executable* owner_;
  std::span<const Tensor> arguments_;
  static_assert(sizeof(Tensor) == sizeof(void*));
  Pointers room_;

 public:
  const std::span<Tensor> held;
  void** const pointers;
};

Executable::Executable(Graph graph, const TraceOptions& options)
    : result_specs_(graph.specs_of(graph.results)),
      schedule_(compile(std::move(graph), options)),
      prelude_(schedule_) {
  for (const BufferId id : std::span(schedule_.tensors).first(schedule_.input_count)) {
    const Schedule::Buffer& buffer = schedule_.buffers[id];
    sources_.push_back(
        {buffer.home, buffer.home == Home::argument ? static_cast<int>(buffer.argument) : id,
         buffer.home == Home::variable ? &buffer.variable->value : &buffer.constant});
  }
  if (!options.plan_memory) return;
  arena_kernel_.emplace(schedule_, options.poison_dead_memory);
  if (backend_of(schedule_.device).traits.has_queue) {
    captured_ = std::make_unique<CapturedArena>(*arena_kernel_, schedule_);
    return;
  }
  // A task needs an output to be waited on. Variables get their new values before a queued call has
  // run, so one that writes them must not be able to fail.
  const bool has_outputs = schedule_.tensors.size() > schedule_.input_count;
  can_be_queued_ =
      has_outputs &&
      (!writes_variables() || std::ranges::none_of(schedule_.steps, &Schedule::Step::may_fail));
}

PlanStats Executable::stats() const {
  return {.kernels = std::ssize(schedule_.steps),
          .arena_bytes = arena_kernel_ ? arena_kernel_->workspace_bytes : 0,
          .arena_bound_bytes = arena_kernel_ ? arena_kernel_->bound_bytes : 0};
}

void Executable::run(std::span<const Tensor> arguments, TensorList& results) const {
  Frame frame(*this, arguments);
  prelude_.bring_up_to_date();
  TensorList finals;
  if (writes_variables()) {
    finals.resize(schedule_.writes.size());
    take_final_values(frame, false, finals);
    if (context.undo_log != nullptr) {
      for (const Schedule::Write& write : schedule_.writes)
        UndoLog::before_write(Variable(*write.variable));
    }
  }
  const bool is_queued = context.stream != nullptr && can_be_queued_;
  if (!is_queued) {
    frame.fetch_inputs();
    for (const Schedule::Write& write : schedule_.writes) {
      const Tensor& current = write.variable->value;
      if (write.may_overwrite && current.device() == schedule_.device && is_sole_owner(current)) {
        drop_packed_forms(buffer_of(current));
        frame.held[schedule_.buffers[write.final.place.buffer].slot] = current;
      }
    }
  }
  if (arena_kernel_) {
    run_planned(frame, is_queued);
  } else {
    run_unplanned(frame);
  }
  if (writes_variables()) take_final_values(frame, true, finals);
  results.reserve(results.size() + schedule_.results.size());
  for (size_t i = 0; i < schedule_.results.size(); ++i) {
    const auto& [place, spec, is_own] = schedule_.results[i];
    Tensor& result =
        results.emplace_back(is_own ? std::move(frame.held[schedule_.buffers[place.buffer].slot])
                                    : make_view(frame.tensor(place.buffer), spec, place.offset));
    if (const Device device = result_specs_[i].device(); device != schedule_.device)
      result = copy_to(result, device);
  }
  // All are read before any is assigned, because one's new value may be another's old one.
  for (size_t i = 0; i < finals.size(); ++i)
    schedule_.writes[i].variable->store(std::move(finals[i]));
}

// Those that the call computes, or else those that are among its inputs. The latter may need a
// copy, so they are taken before anything is overwritten.
void Executable::take_final_values(const Frame& frame, bool computed, TensorList& finals) const {
  for (size_t i = 0; i < finals.size(); ++i) {
    const Schedule::Write& write = schedule_.writes[i];
    const auto [buffer, offset] = write.final.place;
    if ((schedule_.buffers[buffer].home == Home::result) != computed) continue;
    const Tensor& whole = frame.tensor(buffer);
    finals[i] = storable_as(offset == 0 && write.final.spec == whole.spec()
                                ? whole
                                : make_view(whole, write.final.spec.on(whole.device()), offset),
                            write.variable->spec);
  }
}

[[gnu::always_inline]] inline void Executable::run_planned(Frame& frame, bool is_queued) const {
  const ArenaKernel& kernel = *arena_kernel_;  // NOLINT(bugprone-unchecked-optional-access)
  const std::span<const BufferId> tensors = schedule_.tensors;
  const size_t inputs = schedule_.input_count;
  for (size_t slot = inputs; slot < tensors.size(); ++slot)
    frame.allocate(slot, schedule_.buffers[tensors[slot]].spec);
  if (is_queued) {
    PoolVector<TensorRef> operands;
    for (const BufferId id : tensors.first(inputs)) operands.emplace_back(frame.tensor(id));
    context.stream->enqueue("trace", kernel, operands, frame.held.subspan(inputs),
                            shared_from_this());
  } else if (captured_) {
    captured_->run(frame.pointers);
  } else {
    launch(kernel, frame.pointers, frame.pointers + inputs, cpu());
  }
}

// Memory comes and goes kernel by kernel, as in eager mode.
void Executable::run_unplanned(Frame& frame) const {
  const std::span<const Schedule::Buffer> buffers = schedule_.buffers;
  const WorkersStayAwake awake;
  PoolVector<void*> operands;
  for (int index = 0; const Schedule::Step& step : schedule_.steps) {
    operands.clear();
    for (const auto [id, offset] : step.inputs)
      operands.push_back(static_cast<std::byte*>(frame.pointers[buffers[id].slot]) + offset);
    for (const BufferId output : step.outputs)
      operands.push_back(frame.allocate(buffers[output].slot, buffers[output].spec));
    run_profiled(step, schedule_.device, [&] {
      Tensor packed;
      if (const std::optional<Packing>& packing = step.kernel->packing) {
        const Schedule::Place source = step.inputs[packing->input];
        packed = packed_form(frame.tensor(source.buffer), source.offset, *packing);
        operands[packing->input] = packed.impl().data;
      }
      launch(*step.kernel, operands.data(), operands.data() + step.inputs.size(), schedule_.device);
    });
    const auto free_if_dead = [&](BufferId id) {
      if (buffers[id].last == index) frame.held[buffers[id].slot] = {};
    };
    for (const BufferId output : step.outputs) {
      drop_packed_forms(buffer_of(frame.held[buffers[output].slot]));  // It may have been reused.
      free_if_dead(output);
    }
    for (const Schedule::Place input : step.inputs) free_if_dead(input.buffer);
    ++index;
  }
}

}  // namespace tandem::detail
