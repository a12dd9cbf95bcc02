#include "tandem/graph/internal/arena_kernel.h"

#include "tandem/graph/internal/planner.h"
#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/rounding.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem::detail {

ArenaKernel::ArenaKernel(const Schedule& schedule, bool poisons_dead_memory)
    : schedule_(&schedule) {
  const std::vector<Address> addresses = plan(poisons_dead_memory);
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

std::vector<ArenaKernel::Address> ArenaKernel::plan(bool poisons_dead_memory) {
  const int64_t alignment = backend_of(schedule_->device).traits.alignment;
  const auto inputs = static_cast<int>(schedule_->input_count);
  std::vector<Address> addresses(schedule_->buffers.size());
  std::vector<BufferId> planned;
  std::vector<Lifetime> lifetimes;
  int64_t total = 0;
  for (BufferId id = 0; id < std::ssize(addresses); ++id) {
    const Schedule::Buffer& buffer = schedule_->buffers[id];
    if (buffer.home < Home::result) addresses[id] = {Base::input, buffer.slot};
    if (buffer.home == Home::result) addresses[id] = {Base::output, buffer.slot - inputs};
    if (buffer.home != Home::arena || buffer.last < 0) continue;
    planned.push_back(id);
    lifetimes.push_back({round_up(buffer.spec.bytes(), alignment), buffer.first, buffer.last});
    if (__builtin_add_overflow(total, lifetimes.back().bytes, &total))
      throw_out_of_memory(INT64_MAX, memory_stats().in_use_bytes, schedule_->device);
  }
  const MemoryPlan plan = plan_memory(lifetimes);
  workspace_bytes = plan.bytes;
  bound_bytes = memory_bound(lifetimes);
  for (size_t i = 0; i < planned.size(); ++i) {
    addresses[planned[i]].offset = plan.offsets[i];
    if (poisons_dead_memory)
      poison_.push_back({lifetimes[i].last, plan.offsets[i], lifetimes[i].bytes});
  }
  if (poisons_dead_memory) poison_.push_back({-1, 0, plan.bytes});
  std::ranges::sort(poison_, {}, &DeadBytes::after_step);
  return addresses;
}

void ArenaKernel::poison(std::byte* arena, int before_step) const {
  for (const DeadBytes& dead :
       std::ranges::equal_range(poison_, before_step - 1, {}, &DeadBytes::after_step)) {
    backend_of(schedule_->device).fill(arena + dead.offset, 0xff, dead.bytes);
  }
}

void ArenaKernel::run(const Buffers& buffers) const {
  const WorkersStayAwake awake;
  run_steps(buffers, 0, static_cast<int>(launches_.size()));
  context.counts.kernels += std::ssize(launches_) - 1;  // Whoever runs this kernel counts one.
}

void ArenaKernel::run_steps(const Buffers& buffers, int begin, int end) const {
  const std::array<const void* const*, 3> bases{
      reinterpret_cast<const void* const*>(&buffers.workspace), buffers.inputs, buffers.outputs};
  Pointers room(most_operands_);
  void** const pointers = room.data();
  const auto buffers_of = [&](const Launch& launch) {
    const Address* operand = &operands_[launch.first_operand];
    const size_t tensors = launch.inputs + launch.outputs;
    for (size_t i = 0; i <= tensors; ++i, ++operand) {
      const void* base = bases[static_cast<size_t>(operand->base)][operand->index];
      pointers[i] = static_cast<std::byte*>(const_cast<void*>(base)) + operand->offset;
    }
    return Buffers{pointers, pointers + launch.inputs, static_cast<std::byte*>(pointers[tensors])};
  };
  for (int index = begin; index < end; ++index) {
    if (!poison_.empty()) poison(buffers.workspace, index);
    const Launch& launch = launches_[index];
    const Buffers own = buffers_of(launch);
    try {
      run_profiled(schedule_->steps[index], schedule_->device, [&] { launch.kernel->run(own); });
    } catch (...) {
      // After the last check, what the writes kept is gone.
      for (int done = schedule_->steps[index].may_fail ? index : 0; done-- > 0;) {
        if (const auto& undo = schedule_->steps[done].undo) undo->run(buffers_of(launches_[done]));
      }
      throw;
    }
  }
}

}  // namespace tandem::detail
