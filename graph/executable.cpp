#include "tandem/graph/internal/executable.h"

#include "tandem/graph/passes/passes.h"
#include "tandem/graph/planner.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/parallel.h"

namespace tandem::detail {
namespace {

using Home = Schedule::Home;

Schedule compile(Graph graph, const TraceOptions& options) {
  passes::optimise(graph, options);
  Schedule schedule = lower(graph, options);
  if (options.reuse_in_place) reuse_in_place(schedule);
  return schedule;
}

MemoryPlan side_by_side(std::span<const Lifetime> buffers) {
  MemoryPlan plan;
  for (const Lifetime& buffer : buffers)
    plan.offsets.push_back(std::exchange(plan.bytes, plan.bytes + buffer.bytes));
  return plan;
}

}  // namespace

Executable::Executable(Graph graph, const TraceOptions& options,
                       std::shared_ptr<PreludeStore> store)
    : schedule_(compile(std::move(graph), options)), prelude_(schedule_, std::move(store)) {
  assign_addresses(options);
  for (const Schedule::Step& step : schedule_.steps) add_launch(step);
  stats_.kernels = std::ssize(launches_);
}

void Executable::assign_addresses(const TraceOptions& options) {
  const std::vector<int> last = last_uses(schedule_, schedule_.steps);
  addresses_.assign(schedule_.buffers.size(), {0, 0});
  outside_ = prelude_.outputs();
  for (BufferId id = 0; id < std::ssize(last); ++id) {
    const Home home = schedule_.buffers[id].home;
    if (last[id] >= 0 && home != Home::arena && home != Home::prelude) outside_.push_back(id);
  }
  for (int i = 0; i < std::ssize(outside_); ++i) addresses_[outside_[i]].base = i + 1;

  std::vector<BufferId> planned;
  std::vector<Lifetime> lifetimes;
  std::vector<bool> is_seen(last.size());
  for (int index = 0; index < std::ssize(schedule_.steps); ++index) {
    const auto note = [&](BufferId id) {
      if (id == no_buffer || schedule_.buffers[id].home != Home::arena || is_seen[id]) return;
      is_seen[id] = true;
      planned.push_back(id);
      lifetimes.push_back({round_up(schedule_.buffers[id].spec.bytes(), 64), index, last[id]});
    };
    std::ranges::for_each(schedule_.steps[index].outputs, note);
    note(schedule_.steps[index].workspace);
  }
  const MemoryPlan plan = options.plan_memory ? plan_memory(lifetimes) : side_by_side(lifetimes);
  stats_.arena_bytes = plan.bytes;
  stats_.arena_bound_bytes = memory_bound(lifetimes);
  for (size_t i = 0; i < planned.size(); ++i) {
    addresses_[planned[i]].offset = plan.offsets[i];
    if (options.poison_dead_memory)
      poison_.push_back({lifetimes[i].last, plan.offsets[i], lifetimes[i].bytes});
  }
  if (!poison_.empty()) poison_.push_back({-1, 0, plan.bytes});
  std::ranges::sort(poison_, {}, &DeadBytes::after_step);
}

void Executable::add_launch(const Schedule::Step& step) {
  launches_.push_back(
      {step.kernel.get(), operands_.size(), step.inputs.size(), step.outputs.size()});
  for (const auto [buffer, offset] : step.inputs)
    operands_.push_back({addresses_[buffer].base, addresses_[buffer].offset + offset});
  for (const BufferId output : step.outputs) operands_.push_back(addresses_[output]);
  operands_.push_back(step.workspace == no_buffer ? Address{0, 0} : addresses_[step.workspace]);
  most_operands_ = std::max(most_operands_, step.inputs.size() + step.outputs.size() + 1);
}

const Tensor& Executable::tensor_of(BufferId id, std::span<const Tensor> arguments,
                                    const TensorList& held) const {
  const Schedule::Buffer& buffer = schedule_.buffers[id];
  switch (buffer.home) {
    case Home::argument: return arguments[buffer.index];
    case Home::variable: return schedule_.variables[buffer.index].state().value;
    case Home::constant: return schedule_.constants[buffer.index];
    default: return held[addresses_[id].base - 1];
  }
}

void Executable::launch_all(std::span<std::byte* const> bases) const {
  const ScopedBlock scratch(most_operands_ * sizeof(void*));
  auto* pointers = reinterpret_cast<void**>(scratch.data());
  auto dead = poison_.begin();
  for (int index = 0; index < std::ssize(launches_); ++index) {
    for (; dead != poison_.end() && dead->after_step < index; ++dead) {
      std::fill_n(bases[0] + dead->offset, dead->bytes, std::byte{0xff});
    }
    const Launch& launch = launches_[index];
    const size_t tensors = launch.inputs + launch.outputs;
    for (size_t i = 0; i <= tensors; ++i) {
      const Address address = operands_[launch.first_operand + i];
      pointers[i] = bases[address.base] + address.offset;
    }
    launch.kernel->run(
        {pointers, pointers + launch.inputs, static_cast<std::byte*>(pointers[tensors])});
  }
  context.counts.kernels += std::ssize(launches_);
}

void Executable::run(std::span<const Tensor> arguments, TensorList& results) const {
  TensorList held(outside_.size());  // The prelude's values, and the buffers that outlive the call.
  prelude_.fetch(held);
  for (const Schedule::Write& write : schedule_.writes) {
    const Tensor& current = schedule_.variables[write.variable].state().value;
    if (write.may_overwrite && is_sole_owner(current))
      held[addresses_[write.final.place.buffer].base - 1] = current;
  }
  const ScopedBlock arena(stats_.arena_bytes);
  PoolVector<std::byte*> bases(outside_.size() + 1);
  bases[0] = arena.data();
  for (size_t i = 0; i < outside_.size(); ++i) {
    const Schedule::Buffer& buffer = schedule_.buffers[outside_[i]];
    if (buffer.home == Home::result && !held[i].defined()) held[i] = allocate_tensor(buffer.spec);
    bases[i + 1] = values_of("trace", tensor_of(outside_[i], arguments, held));
  }

  launch_all(bases);

  const auto value_of = [&](const Schedule::Exit& exit) {
    const Tensor& whole = tensor_of(exit.place.buffer, arguments, held);
    return exit.place.offset == 0 && exit.spec == whole.spec()
               ? whole
               : make_view(whole, exit.spec, exit.place.offset);
  };
  for (const Schedule::Exit& result : schedule_.results) results.push_back(value_of(result));
  // All are read before any is assigned, because one's new value may be another's old one.
  TensorList finals;
  finals.reserve(schedule_.writes.size());
  for (const Schedule::Write& write : schedule_.writes) finals.push_back(value_of(write.final));
  for (size_t i = 0; i < finals.size(); ++i) {
    const Schedule::Write& write = schedule_.writes[i];
    const Variable& variable = schedule_.variables[write.variable];
    if (write.may_overwrite && &finals[i].impl() == &variable.state().value.impl())
      mark_overwritten(finals[i]);
    variable.assign(finals[i]);
  }
}

}  // namespace tandem::detail
