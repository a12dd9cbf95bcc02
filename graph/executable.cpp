#include "tandem/graph/internal/executable.h"

#include "tandem/graph/passes/passes.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/stream.h"
#include "tandem/runtime/internal/transfer.h"
#include "tandem/runtime/undo_log.h"

namespace tandem::detail {
namespace {

using Home = Schedule::Home;

std::vector<Device> devices_of_results(const Graph& graph) {
  std::vector<Device> devices;
  devices.reserve(graph.results.size());
  for (const ValueId result : graph.results) devices.push_back(graph.values[result].device());
  return devices;
}

// A Variable keeps no part of a larger buffer. Were that copied at the call's end, it could run out
// of memory after other Variables had been overwritten.
void copy_assigned_parts(Graph& graph) {
  std::vector<int64_t> whole_bytes(
      graph.values.size());  // Of the buffer that a node's output is in.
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

Schedule compile(Graph graph, const TraceOptions& options) {
  passes::place_on_one_device(graph);
  copy_assigned_parts(graph);
  passes::optimise(graph, options);
  Schedule schedule = lower(graph, options);
  if (options.reuse_in_place) reuse_in_place(schedule);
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
        block_(owner.tensors_.size() * (sizeof(Tensor) + sizeof(void*))),
        held(reinterpret_cast<Tensor*>(block_.data()), owner.tensors_.size()),
        pointers(reinterpret_cast<void**>(held.data() + held.size())) {
    std::uninitialized_default_construct(held.begin(), held.end());
  }
  ~Frame() { std::destroy(held.begin(), held.end()); }

  const Tensor& tensor(BufferId id) const {
    const Schedule& schedule = owner_->schedule_;
    const Schedule::Buffer& buffer = schedule.buffers[id];
    if (const Tensor& own = held[owner_->slots_[id]]; own.defined()) return own;
    switch (buffer.home) {
      case Home::argument: return arguments_[buffer.index];
      case Home::variable: return schedule.variables[buffer.index]->value;
      case Home::prelude: return owner_->prelude_.value(id);
      case Home::constant: return schedule.constants[buffer.index];
      default: return held[owner_->slots_[id]];
    }
  }

  /// Finds an input's memory, after uploading it if it is on the CPU and the graph is not.
  void fetch(BufferId id) {
    const int slot = owner_->slots_[id];
    if (tensor(id).device() != owner_->schedule_.device)
      held[slot] = copy_to(tensor(id), owner_->schedule_.device);
    pointers[slot] = values_of("trace", tensor(id));
  }

  /// Gives an output its memory, unless it is to overwrite some.
  void* allocate(BufferId id) {
    const int slot = owner_->slots_[id];
    if (!held[slot].defined()) held[slot] = allocate_tensor(owner_->schedule_.buffers[id].spec);
    return pointers[slot] = held[slot].impl().data;
  }

  Tensor view_of(const Schedule::Exit& exit) const {
    return make_view(tensor(exit.place.buffer), exit.spec, exit.place.offset);
  }

 private:
  const Executable* owner_;
  std::span<const Tensor> arguments_;
  ScopedBlock block_;

 public:
  const std::span<Tensor> held;
  void** const pointers;
};

Executable::Executable(Graph graph, const TraceOptions& options)
    : result_devices_(devices_of_results(graph)),
      schedule_(compile(std::move(graph), options)),
      prelude_(schedule_),
      slots_(schedule_.buffers.size()),
      last_uses_(last_uses(schedule_, schedule_.steps)) {
  const auto add_tensors = [&](Home home) {
    for (BufferId id = 0; id < std::ssize(slots_); ++id) {
      if (last_uses_[id] >= 0 && schedule_.buffers[id].home == home) tensors_.push_back(id);
    }
  };
  for (const Home home : {Home::prelude, Home::argument, Home::variable, Home::constant})
    add_tensors(home);
  input_count_ = tensors_.size();
  add_tensors(Home::result);
  if (options.plan_memory) {
    arena_kernel_.emplace(schedule_, tensors_, input_count_, options.poison_dead_memory);
    // Variables get their new values before a queued call has run, so it must not be able to fail.
    can_be_queued_ =
        !writes_variables() || std::ranges::none_of(schedule_.steps, &Schedule::Step::may_fail);
    if (backend_of(schedule_.device).traits.has_queue) {
      captured_ =
          std::make_unique<CapturedArena>(*arena_kernel_, schedule_, tensors_, input_count_);
      can_be_queued_ = false;
    }
  } else {
    add_tensors(Home::arena);
  }
  for (int slot = 0; slot < std::ssize(tensors_); ++slot) slots_[tensors_[slot]] = slot;
}

PlanStats Executable::stats() const {
  return {.kernels = std::ssize(schedule_.steps),
          .arena_bytes = arena_kernel_ ? arena_kernel_->workspace_bytes : 0,
          .arena_bound_bytes = arena_kernel_ ? arena_kernel_->bound_bytes() : 0};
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
        UndoLog::before_write(Variable(*schedule_.variables[write.variable]));
    }
  }
  const bool is_queued = context.stream != nullptr && can_be_queued_;
  if (!is_queued) {
    for (size_t slot = 0; slot < input_count_; ++slot) frame.fetch(tensors_[slot]);
    for (const Schedule::Write& write : schedule_.writes) {
      const Tensor& current = schedule_.variables[write.variable]->value;
      if (write.may_overwrite && current.device() == schedule_.device && is_sole_owner(current)) {
        drop_packed_forms(buffer_of(current));
        frame.held[slots_[write.final.place.buffer]] = current;
      }
    }
  }
  if (arena_kernel_) {
    run_planned(frame, is_queued);
  } else {
    run_unplanned(frame);
  }
  if (writes_variables()) take_final_values(frame, true, finals);
  for (size_t i = 0; i < schedule_.results.size(); ++i) {
    const Schedule::Exit& exit = schedule_.results[i];
    Tensor& result =
        results.emplace_back(exit.is_own ? frame.tensor(exit.place.buffer) : frame.view_of(exit));
    if (result_devices_[i] != schedule_.device) result = copy_to(result, result_devices_[i]);
  }
  // All are read before any is assigned, because one's new value may be another's old one.
  for (size_t i = 0; i < finals.size(); ++i)
    schedule_.variables[schedule_.writes[i].variable]->store(std::move(finals[i]));
}

// Those that the call computes, or else those that are among its inputs. The latter may need a
// copy, so they are taken before anything is overwritten.
void Executable::take_final_values(const Frame& frame, bool computed, TensorList& finals) const {
  for (size_t i = 0; i < finals.size(); ++i) {
    const Schedule::Write& write = schedule_.writes[i];
    const auto [buffer, offset] = write.final.place;
    if ((schedule_.buffers[buffer].home == Home::result) != computed) continue;
    const Tensor& whole = frame.tensor(buffer);
    finals[i] = schedule_.variables[write.variable]->storable(
        offset == 0 && write.final.spec == whole.spec()
            ? whole
            : make_view(whole, write.final.spec.on(whole.device()), offset));
  }
}

void Executable::run_planned(Frame& frame, bool is_queued) const {
  const ArenaKernel& kernel = *arena_kernel_;  // NOLINT(bugprone-unchecked-optional-access)
  for (size_t slot = input_count_; slot < tensors_.size(); ++slot) frame.allocate(tensors_[slot]);
  if (is_queued) {
    PoolVector<TensorRef> inputs;
    for (size_t slot = 0; slot < input_count_; ++slot)
      inputs.emplace_back(frame.tensor(tensors_[slot]));
    context.stream->enqueue("trace", kernel, inputs, frame.held.subspan(input_count_),
                            shared_from_this());
    return;
  }
  if (captured_) {
    captured_->run(frame.pointers);
    return;
  }
  const ScopedBlock arena(kernel.workspace_bytes);
  ++context.counts.kernels;
  kernel.run({frame.pointers, frame.pointers + input_count_, arena.data()});
}

// Memory comes and goes kernel by kernel, as in eager mode.
void Executable::run_unplanned(Frame& frame) const {
  PoolVector<void*> operands;
  for (int index = 0; index < std::ssize(schedule_.steps); ++index) {
    const Schedule::Step& step = schedule_.steps[index];
    operands.clear();
    for (const auto [buffer, offset] : step.inputs)
      operands.push_back(static_cast<std::byte*>(frame.pointers[slots_[buffer]]) + offset);
    for (const BufferId output : step.outputs) operands.push_back(frame.allocate(output));
    run_profiled(step, schedule_.device, [&] {
      Tensor packed;
      if (const std::optional<Packing>& packing = step.kernel->packing) {
        const Schedule::Place source = step.inputs[packing->input];
        packed = packed_form(frame.tensor(source.buffer), source.offset, *packing);
        operands[packing->input] = packed.impl().data;
      }
      const Workspace workspace(step.kernel->workspace_bytes, schedule_.device);
      step.kernel->run({operands.data(), operands.data() + step.inputs.size(), workspace.data()});
    });
    const auto free_if_dead = [&](BufferId id) {
      if (last_uses_[id] == index) frame.held[slots_[id]] = {};
    };
    for (const BufferId output : step.outputs) {
      drop_packed_forms(buffer_of(frame.held[slots_[output]]));  // It may have been reused.
      free_if_dead(output);
    }
    for (const Schedule::Place input : step.inputs) free_if_dead(input.buffer);
  }
  context.counts.kernels += std::ssize(schedule_.steps);
}

}  // namespace tandem::detail
