#include "tandem/graph/internal/prelude.h"

#include "tandem/runtime/internal/hash.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/transfer.h"

namespace tandem::detail {
namespace {

using Home = Schedule::Home;
using Step = Schedule::Step;

void run_step(const Schedule& schedule, const Step& step, std::vector<Tensor>& tensors) {
  std::vector<void*> pointers;
  for (const auto [id, offset] : step.inputs) {
    const Schedule::Buffer& buffer = schedule.buffers[id];
    if (buffer.home == Home::variable)
      tensors[id] = copy_to(schedule.variables[buffer.index].impl().value, schedule.device);
    if (buffer.home == Home::constant) tensors[id] = schedule.constants[buffer.index];
  }
  pointers.reserve(step.inputs.size() + step.outputs.size());
  for (const auto [id, offset] : step.inputs)
    pointers.push_back(values_of("trace", tensors[id]) + offset);
  for (const BufferId output : step.outputs) {
    tensors[output] = allocate_tensor(schedule.buffers[output].spec);
    pointers.push_back(tensors[output].impl().data);
  }
  const Workspace workspace(step.kernel->workspace_bytes, schedule.device);
  run_profiled(step, schedule.device, [&] {
    step.kernel->run({pointers.data(), pointers.data() + step.inputs.size(), workspace.data()});
  });
  ++context.counts.kernels;
}

}  // namespace

Prelude::Prelude(const Schedule& schedule, std::shared_ptr<PreludeStore> store)
    : schedule_(&schedule), store_(std::move(store)) {
  const std::vector<int> read_by_calls = last_uses(schedule, schedule.steps);
  const std::vector<int> read_here = last_uses(schedule, schedule.prelude);
  const std::scoped_lock lock(store_->mutex);
  std::erase_if(store_->values, [](const auto& entry) { return entry.second.expired(); });
  for (BufferId id = 0; id < std::ssize(schedule.buffers); ++id) {
    const Schedule::Buffer& buffer = schedule.buffers[id];
    if (buffer.home == Home::variable && buffer.key != 0 && read_here[id] >= 0)
      sources_.push_back(schedule.variables[buffer.index]);
    if (buffer.home != Home::prelude || read_by_calls[id] < 0) continue;
    std::weak_ptr<PreludeStore::Value>& shared = store_->values[buffer.key];
    outputs_.push_back(id);
    values_.push_back(shared.lock());
    if (!values_.back()) shared = values_.back() = std::make_shared<PreludeStore::Value>();
  }
}

void Prelude::fetch(std::span<Tensor> tensors) const {
  if (schedule_->prelude.empty()) return;
  uint64_t versions = 1;  // Versions only rise, so an equal sum means that none has changed.
  for (const Variable& variable : sources_) versions += variable.version();
  const std::scoped_lock lock(store_->mutex);
  if (versions != versions_seen_) recompute();
  versions_seen_ = versions;
  for (size_t i = 0; i < values_.size(); ++i) tensors[i] = values_[i]->tensor;
}

std::vector<uint64_t> Prelude::current_stamps() const {
  std::vector<uint64_t> stamps(schedule_->buffers.size());
  for (const Step& step : schedule_->prelude) {
    uint64_t stamp = 1;
    for (const Schedule::Place input : step.inputs) {
      const Schedule::Buffer& buffer = schedule_->buffers[input.buffer];
      stamp = hash_mix(stamp, buffer.home == Home::variable
                                  ? schedule_->variables[buffer.index].version()
                                  : stamps[input.buffer]);
    }
    for (const BufferId output : step.outputs) stamps[output] = stamp;
  }
  return stamps;
}

// Runs only the steps behind stale values, and any that may fail.
void Prelude::recompute() const {
  const std::vector<Step>& steps = schedule_->prelude;
  const std::vector<uint64_t> stamps = current_stamps();
  const auto is_stale = [&](size_t i) {
    return !values_[i]->tensor.defined() || values_[i]->stamp != stamps[outputs_[i]];
  };
  std::vector<int> readers(stamps.size());
  for (size_t i = 0; i < values_.size(); ++i) readers[outputs_[i]] = is_stale(i) ? 1 : 0;
  std::vector<bool> runs(steps.size());
  for (size_t index = steps.size(); index-- > 0;) {
    runs[index] =
        steps[index].may_fail ||
        std::ranges::any_of(steps[index].outputs, [&](BufferId id) { return readers[id] != 0; });
    if (!runs[index]) continue;
    for (const Schedule::Place input : steps[index].inputs) ++readers[input.buffer];
  }

  std::vector<Tensor> tensors(stamps.size());
  for (size_t index = 0; index < steps.size(); ++index) {
    if (!runs[index]) continue;
    run_step(*schedule_, steps[index], tensors);
    for (const Schedule::Place input : steps[index].inputs) {
      if (--readers[input.buffer] == 0) tensors[input.buffer] = {};
    }
  }
  for (size_t i = 0; i < values_.size(); ++i) {
    if (is_stale(i)) *values_[i] = {std::move(tensors[outputs_[i]]), stamps[outputs_[i]]};
  }
}

}  // namespace tandem::detail
