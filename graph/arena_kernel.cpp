#include "tandem/graph/internal/arena_kernel.h"

#include "tandem/graph/internal/planner.h"
#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/pool.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::detail {

ArenaKernel::ArenaKernel(const Schedule& schedule, std::span<const BufferId> outside, size_t inputs,
                         bool poisons_dead_memory)
    : schedule_(&schedule) {
  std::vector<Address> addresses(schedule.buffers.size());
  for (size_t i = 0; i < outside.size(); ++i) {
    addresses[outside[i]] = {i < inputs ? Base::input : Base::output,
                             static_cast<int>(i < inputs ? i : i - inputs)};
  }
  plan(addresses, poisons_dead_memory);
  for (const Schedule::Step& step : schedule.steps) {
    launches_.push_back(
        {step.kernel.get(), operands_.size(), step.inputs.size(), step.outputs.size()});
    for (const auto [buffer, offset] : step.inputs)
      operands_.emplace_back(addresses[buffer]).offset += offset;
    for (const BufferId output : step.outputs) operands_.push_back(addresses[output]);
    operands_.push_back(step.workspace == no_buffer ? Address() : addresses[step.workspace]);
    most_operands_ = std::max(most_operands_, step.inputs.size() + step.outputs.size() + 1);
  }
}

void ArenaKernel::plan(std::vector<Address>& addresses, bool poisons_dead_memory) {
  const std::vector<int> last = last_uses(*schedule_, schedule_->steps);
  const int64_t alignment = backend_of(schedule_->device).traits.alignment;
  std::vector<BufferId> planned;
  std::vector<Lifetime> lifetimes;
  std::vector<bool> is_seen(last.size());
  for (int index = 0; index < std::ssize(schedule_->steps); ++index) {
    const auto note = [&](BufferId id) {
      if (id == no_buffer || schedule_->buffers[id].home != Schedule::Home::arena || is_seen[id])
        return;
      is_seen[id] = true;
      planned.push_back(id);
      lifetimes.push_back(
          {round_up(schedule_->buffers[id].spec.bytes(), alignment), index, last[id]});
    };
    std::ranges::for_each(schedule_->steps[index].outputs, note);
    note(schedule_->steps[index].workspace);
  }
  int64_t total = 0;
  for (const Lifetime& lifetime : lifetimes) {
    if (__builtin_add_overflow(total, lifetime.bytes, &total))
      throw_out_of_memory(INT64_MAX, memory_stats().in_use_bytes, schedule_->device);
  }
  const MemoryPlan plan = plan_memory(lifetimes);
  workspace_bytes = plan.bytes;
  bound_bytes_ = memory_bound(lifetimes);
  for (size_t i = 0; i < planned.size(); ++i) {
    addresses[planned[i]].offset = plan.offsets[i];
    if (poisons_dead_memory)
      poison_.push_back({lifetimes[i].last, plan.offsets[i], lifetimes[i].bytes});
  }
  if (poisons_dead_memory) poison_.push_back({-1, 0, plan.bytes});
  std::ranges::sort(poison_, {}, &DeadBytes::after_step);
}

void ArenaKernel::poison(std::byte* arena, int before_step) const {
  for (const DeadBytes& dead :
       std::ranges::equal_range(poison_, before_step - 1, {}, &DeadBytes::after_step)) {
    backend_of(schedule_->device).fill(arena + dead.offset, 0xff, dead.bytes);
  }
}

void ArenaKernel::run(const Buffers& buffers) const {
  run_steps(buffers, 0, static_cast<int>(launches_.size()));
  context.counts.kernels += std::ssize(launches_) - 1;  // Whoever runs this kernel counts one.
}

void ArenaKernel::run_steps(const Buffers& buffers, int begin, int end) const {
  const std::array<const void* const*, 3> bases{
      reinterpret_cast<const void* const*>(&buffers.workspace), buffers.inputs, buffers.outputs};
  const ScopedBlock scratch(most_operands_ * sizeof(void*));
  auto* pointers = reinterpret_cast<void**>(scratch.data());
  for (int index = begin; index < end; ++index) {
    if (!poison_.empty()) poison(buffers.workspace, index);
    const Launch& launch = launches_[index];
    const Address* operand = &operands_[launch.first_operand];
    const size_t tensors = launch.inputs + launch.outputs;
    for (size_t i = 0; i <= tensors; ++i, ++operand) {
      const void* base = bases[static_cast<size_t>(operand->base)][operand->index];
      pointers[i] = static_cast<std::byte*>(const_cast<void*>(base)) + operand->offset;
    }
    run_profiled(schedule_->steps[index], schedule_->device, [&] {
      launch.kernel->run(
          {pointers, pointers + launch.inputs, static_cast<std::byte*>(pointers[tensors])});
    });
  }
}

}  // namespace tandem::detail
