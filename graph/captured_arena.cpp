#include "tandem/graph/internal/captured_arena.h"

#include "tandem/runtime/internal/storage.h"

namespace tandem::detail {
namespace {

// Recording costs about as much as this many calls save by not copying an operand.
constexpr int cost_of_a_move = 64;
constexpr int too_restless = 2 * cost_of_a_move;

// In updates of a launch. These are guesses, on the side of not copying.
constexpr int cost_of_leaving_out = 4;
constexpr int cost_of_copying = 16;

}  // namespace

CapturedArena::CapturedArena(const ArenaKernel& kernel, const Schedule& schedule)
    : kernel_(&kernel),
      device_(schedule.device),
      backend_(&accelerator_of(device_)),
      inputs_(schedule.input_count),
      addresses_(schedule.tensors.size() + 1),
      run_step_([this](int step) {
        kernel_->run_steps({addresses_.data(), addresses_.data() + inputs_,
                            static_cast<std::byte*>(addresses_.back())},
                           step, step + 1);
      }),
      run_guarded_([this](int step) { run_guarded(step); }) {
  std::vector<bool> is_variable(schedule.buffers.size());
  std::vector<bool> is_in_place(schedule.buffers.size());
  for (const Schedule::Write& write : schedule.writes) {
    is_variable[write.final.place.buffer] = true;
    if (write.may_overwrite) is_in_place[write.final.place.buffer] = true;
  }
  for (const BufferId id : schedule.tensors) {
    const Home home = schedule.buffers[id].home;
    operands_.push_back({extent_bytes(schedule.buffers[id].spec),
                         home == Home::argument || (home == Home::result && !is_variable[id])});
  }
  operands_.push_back({kernel.workspace_bytes, false});
  for (int index = 0; const Schedule::Step& step : schedule.steps) {
    const auto note_use = [&](Operand& operand) {
      if (operand.steps.empty() || operand.steps.back() != index) operand.steps.push_back(index);
    };
    const auto note_buffer = [&](BufferId id) {
      if (schedule.buffers[id].home != Home::arena) note_use(operands_[schedule.buffers[id].slot]);
    };
    std::ranges::for_each(step.inputs, note_buffer, &Schedule::Place::buffer);
    std::ranges::for_each(step.outputs, note_buffer);
    note_use(operands_.back());
    steps_.push_back(
        {step.may_fail, step.has_bodies,
         std::ranges::any_of(step.outputs, [&](BufferId id) { return bool{is_in_place[id]}; })});
    ++index;
  }
  // What an undo reads lasts only until the last check, so the host must be there to run it.
  const auto has_undo = [](const Schedule::Step& step) { return step.undo != nullptr; };
  if (std::ranges::any_of(steps_, &Step::may_fail) &&
      std::ranges::none_of(schedule.steps, has_undo))
    verdict_ = backend_->new_verdict();
}

void CapturedArena::run(void* const* pointers) {
  const std::scoped_lock lock(mutex_);
  const size_t arena = operands_.size() - 1;
  const ScopedBlock borrowed(operands_[arena].own.defined() ? 0 : operands_[arena].bytes, device_);
  bool is_first_run = !is_surveyed_;
  for (size_t i = 0; i <= arena; ++i)
    is_first_run |= settle(i, i < arena ? pointers[i] : borrowed.data());

  for (size_t i = 0; i < inputs_; ++i) {
    if (operands_[i].own.defined()) backend_->copy(addresses_[i], pointers[i], operands_[i].bytes);
  }
  context.counts.kernels += std::ssize(steps_);
  // Libraries load code and choose algorithms in their first run, which a recording does not allow.
  if (is_first_run || context.profiler != nullptr) {
    run_one_by_one();
  } else {
    if (stretches_.empty()) divide_into_stretches();
    bool is_undecided = false;
    for (Stretch& stretch : stretches_) {
      if (stretch.awaits_verdict && std::exchange(is_undecided, false)) verdict_->await();
      run_stretch(stretch);
      if (stretch.has_checks) verdict_->mark();
      is_undecided |= stretch.has_checks;
    }
    if (is_undecided) verdict_->await();
  }
  for (size_t i = inputs_; i < arena; ++i) {
    if (operands_[i].own.defined()) backend_->copy(pointers[i], addresses_[i], operands_[i].bytes);
  }
}

bool CapturedArena::settle(size_t index, void* address) {
  Operand& operand = operands_[index];
  if (operand.own.defined()) return false;
  if (address == addresses_[index] || !is_surveyed_) {
    operand.restlessness = std::max(operand.restlessness - 1, 0);
    addresses_[index] = address;
    return false;
  }
  operand.restlessness = std::min(operand.restlessness, too_restless) + cost_of_a_move;
  const bool is_restless = operand.restlessness > too_restless;
  // The arena needs no copying.
  const bool suits_a_copy = &operand == &operands_.back() || is_cheaper_to_copy(operand);
  if (is_restless && suits_a_copy) {
    operand.own = allocate_tensor(Spec(u8, {operand.bytes}, device_));
    address = operand.own.impl().data;
  }
  const auto skew = [](const void* at) {
    return reinterpret_cast<uintptr_t>(at) % Accelerator::alignment;
  };
  const bool is_realigned = skew(std::exchange(addresses_[index], address)) != skew(address);
  bool needs_recording = false;
  for (const int user : operand.steps) {
    Step& step = steps_[user];
    step.has_moved = true;
    if (step.can_update || step.is_left_out) continue;
    step.is_left_out = operand.is_passed && !suits_a_copy;
    if (step.is_left_out) stretches_.clear();
    needs_recording |= !step.is_left_out;
  }
  return needs_recording && is_realigned;
}

// A model has too many weights to leave their steps out.
bool CapturedArena::is_cheaper_to_copy(const Operand& operand) const {
  int64_t cost = 0;
  for (const int user : operand.steps) {
    const Step& step = steps_[user];
    if (step.needs_host) continue;
    if (!step.can_update && !operand.is_passed) return true;
    cost += step.can_update ? step.survey.launches : cost_of_leaving_out;
  }
  return cost > cost_of_copying;
}

void CapturedArena::run_one_by_one() {
  for (int index = 0; index < std::ssize(steps_); ++index) {
    if (is_surveyed_) {
      run_step_(index);
      continue;
    }
    Step& step = steps_[index];
    step.survey = backend_->survey(index, run_step_);
    step.needs_host = step.has_bodies || (step.may_fail && !(verdict_ && step.survey.can_defer));
    step.is_left_out = step.needs_host;
    step.can_update = !step.survey.has_other_work;
    if (step.may_fail && !step.needs_host) first_deferred_ = std::min(first_deferred_, index);
  }
  is_surveyed_ = true;
}

// One ends with the last check, so that the host need not wait for more than that. One begins
// where the verdict must be known: the host is about to read values, or work that cannot be halted
// is about to write a Variable.
void CapturedArena::divide_into_stretches() {
  const auto is_check = [](const Step& step) { return step.may_fail && !step.needs_host; };
  auto checks_left = std::ranges::count_if(steps_, is_check);
  bool is_undecided = false;
  bool has_ended = true;
  int launches = 0;
  for (int index = 0; const Step& step : steps_) {
    const bool awaits =
        is_undecided && (step.needs_host || (step.writes_variable && step.survey.has_other_work));
    if (has_ended || awaits || step.is_left_out) {
      stretches_.push_back({index, index, awaits});
      launches = 0;
    }
    Stretch& stretch = stretches_.back();
    stretch.end = ++index;
    launches += step.survey.launches;
    // A replay costs more than one launch.
    stretch.is_recorded |= !step.is_left_out && (launches > 1 || step.survey.has_other_work);
    stretch.has_checks |= is_check(step);
    is_undecided = is_check(step) || (is_undecided && !awaits);
    has_ended = step.is_left_out || (is_check(step) && --checks_left == 0);
  }
}

void CapturedArena::run_stretch(Stretch& stretch) {
  if (!stretch.is_recorded) {
    for (int index = stretch.begin; index < stretch.end; ++index) run_guarded(index);
    return;
  }
  std::unique_ptr<RecordedSteps> recording = std::move(stretch.recording);  // An error drops it.
  for (int index = stretch.begin; index < stretch.end; ++index) {
    Step& step = steps_[index];
    if (!std::exchange(step.has_moved, false) || !recording) continue;
    step.can_update = step.can_update && recording->update(index, run_guarded_);
    if (!step.can_update) recording = nullptr;
  }
  if (!recording) recording = backend_->record(stretch.begin, stretch.end, run_guarded_);
  recording->replay();
  stretch.recording = std::move(recording);
}

void CapturedArena::run_guarded(int step) {
  if (step >= first_deferred_ && !steps_[step].needs_host) {
    verdict_->guard(step, run_step_);
  } else {
    run_step_(step);
  }
}

}  // namespace tandem::detail
