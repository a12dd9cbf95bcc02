#include "tandem/graph/internal/prelude.h"

#include <map>

#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/transfer.h"

namespace tandem::detail {

/// One way to compute a value, shared by all the graphs that have it. `mutex()` guards the fields.
class Derivation : Pinned {
 public:
  static std::mutex& mutex() { return mutex_across_forks<Derivation>(); }

  static std::shared_ptr<Derivation> of(const Key& key) {
    const auto fresh = std::make_shared<Derivation>(key);
    const std::scoped_lock lock(mutex());
    std::weak_ptr<Derivation>& known = all()[key];
    if (std::shared_ptr<Derivation> existing = known.lock()) return existing;
    known = fresh;
    return fresh;
  }

  explicit Derivation(Key key) : key_(std::move(key)) {}
  ~Derivation() {
    const std::scoped_lock lock(mutex());
    if (const auto known = all().find(key_); known != all().end() && known->second.expired())
      all().erase(known);
  }

  const uint64_t id = fresh_id();  ///< Stands for the key in the keys of what is derived from this.
  uint64_t version = 0;            ///< Rises when an input's does.
  std::vector<uint64_t> input_versions;
  std::weak_ptr<Tensor> value;  ///< Undefined while it is stale.

 private:
  static std::map<Key, std::weak_ptr<Derivation>>& all() {
    static auto* const derivations = new std::map<Key, std::weak_ptr<Derivation>>;
    return *derivations;
  }

  Key key_;
};

namespace {

using Step = Schedule::Step;

void run_step(const Schedule& schedule, const Step& step, std::vector<Tensor>& tensors) {
  std::vector<void*> pointers;
  for (const auto [id, offset] : step.inputs) {
    const Schedule::Buffer& buffer = schedule.buffers[id];
    if (buffer.home == Home::variable)
      tensors[id] = copy_to(buffer.variable->value, schedule.device);
    if (buffer.home == Home::constant) tensors[id] = buffer.constant;
    pointers.push_back(values_of("trace", tensors[id]) + offset);
  }
  if (step.packs != nullptr && schedule.buffers[step.inputs[0].buffer].home != Home::prelude) {
    const Schedule::Place source = step.inputs[0];
    run_profiled(step, schedule.device, [&] {
      tensors[step.outputs[0]] = packed_form(tensors[source.buffer], source.offset, *step.packs);
    });
    return;
  }
  for (const BufferId output : step.outputs) {
    tensors[output] = allocate_tensor(schedule.buffers[output].spec);
    pointers.push_back(tensors[output].impl().data);
  }
  run_profiled(step, schedule.device, [&] {
    launch(*step.kernel, pointers.data(), pointers.data() + step.inputs.size(), schedule.device);
  });
}

}  // namespace

Prelude::Prelude(const Schedule& schedule) : schedule_(&schedule) {
  if (schedule.prelude.empty()) return;
  derivations_.resize(schedule.buffers.size());
  values_.resize(schedule.buffers.size());
  std::vector<bool> is_read(schedule.buffers.size());
  for (const Step& step : schedule.prelude) {
    std::vector<Key> inputs;
    for (const Schedule::Place input : step.inputs) {
      inputs.push_back(key_of(input));
      const VariableState* variable = schedule.buffers[input.buffer].variable;
      if (variable != nullptr && !is_read[input.buffer]) sources_.push_back(variable);
      is_read[input.buffer] = true;
    }
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      const BufferId id = step.outputs[i];
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a prelude's steps have one
      derivations_[id] = Derivation::of(Key(*step.recipe, inputs, i));
      if (schedule.buffers[id].last < 0) continue;
      const std::scoped_lock lock(Derivation::mutex());
      values_[id] = derivations_[id]->value.lock();
      if (!values_[id]) derivations_[id]->value = values_[id] = std::make_shared<Tensor>();
    }
  }
}

Key Prelude::key_of(Schedule::Place place) const {
  const Schedule::Buffer& buffer = schedule_->buffers[place.buffer];
  const Home home = buffer.home;
  if (home == Home::prelude) return Key(home, derivations_[place.buffer]->id, place.offset);
  if (home == Home::variable) return Key(home, buffer.variable->id, place.offset);
  // Numbers are known by their bits, because every trace makes its own tensors for them.
  const Tensor& constant = buffer.constant;
  if (constant.numel() == 1) return Key(home, buffer.spec, bits_of(constant));
  const TensorImpl& memory = buffer_of(constant);
  return Key(home, memory.id, constant.impl().data - memory.data + place.offset);
}

// Drops the shared values whose inputs have changed, and gives the others by buffer.
std::vector<Tensor> Prelude::current_values() const {
  std::vector<Tensor> tensors(values_.size());
  const std::scoped_lock lock(Derivation::mutex());
  for (const Step& step : schedule_->prelude) {
    std::vector<uint64_t> versions;
    for (const Schedule::Place input : step.inputs) {
      const Schedule::Buffer& buffer = schedule_->buffers[input.buffer];
      if (buffer.home == Home::prelude) versions.push_back(derivations_[input.buffer]->version);
      if (buffer.home == Home::variable) versions.push_back(buffer.variable->version);
    }
    for (const BufferId id : step.outputs) {
      Derivation& derivation = *derivations_[id];
      const std::shared_ptr<Tensor> value = derivation.value.lock();
      if (derivation.input_versions != versions) {
        derivation.input_versions = versions;
        ++derivation.version;
        if (value) *value = {};
      }
      if (value) tensors[id] = *value;
    }
  }
  return tensors;
}

// Runs only the steps behind missing values, and any that may fail.
void Prelude::recompute(uint64_t versions) const {
  const std::scoped_lock one_at_a_time(recomputing_);
  if (versions_seen_ == versions) return;
  const std::vector<Step>& steps = schedule_->prelude;
  std::vector<Tensor> tensors = current_values();
  std::vector<int> readers(values_.size());
  for (size_t id = 0; id < values_.size(); ++id) readers[id] = values_[id] ? 1 : 0;
  const auto is_missing = [&](BufferId id) { return readers[id] != 0 && !tensors[id].defined(); };
  std::vector<bool> runs(steps.size());
  for (size_t index = steps.size(); index-- > 0;) {
    runs[index] = steps[index].may_fail || std::ranges::any_of(steps[index].outputs, is_missing);
    if (!runs[index]) continue;
    for (const Schedule::Place input : steps[index].inputs) ++readers[input.buffer];
  }

  for (size_t index = 0; index < steps.size(); ++index) {
    if (!runs[index]) continue;
    run_step(*schedule_, steps[index], tensors);
    for (const Schedule::Place input : steps[index].inputs) {
      if (--readers[input.buffer] == 0) tensors[input.buffer] = {};
    }
  }
  const std::scoped_lock lock(Derivation::mutex());
  for (size_t id = 0; id < values_.size(); ++id) {
    if (values_[id] && !values_[id]->defined()) *values_[id] = std::move(tensors[id]);
  }
  versions_seen_ = versions;
}

}  // namespace tandem::detail
