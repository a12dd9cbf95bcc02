#include <numeric>

#include "tandem/graph/internal/schedule.h"

namespace tandem::detail {
namespace {

using Home = Schedule::Home;
using Step = Schedule::Step;

class InPlace {
 public:
  explicit InPlace(Schedule& schedule)
      : schedule_(&schedule),
        last_(last_uses(schedule, schedule.steps)),
        producers_(schedule.buffers.size(), -1),
        is_taken_(schedule.buffers.size()),
        merged_into_(schedule.buffers.size()) {
    std::iota(merged_into_.begin(), merged_into_.end(), 0);
    for (int index = 0; index < std::ssize(schedule.steps); ++index) {
      for (const BufferId output : schedule.steps[index].outputs) producers_[output] = index;
      if (schedule.steps[index].may_fail) last_check_ = index;
    }
  }

  // Walks back from the final value, through steps that can each work in place, to one that can
  // take over the Variable's buffer. So several assign_slices cost only their slices.
  void update_in_own_memory(Schedule::Write& write) {
    const BufferId final = write.final.place.buffer;
    if (schedule_->buffers[final].home != Home::result ||
        schedule_->buffers[final].spec != write.final.spec || is_taken_[final])
      return;
    std::vector<BufferId> chain{final};
    for (int index = producers_[final]; index > last_check_; index = producers_[chain.back()]) {
      const BufferId previous = dying_input(index, chain.back(), write.initial);
      if (previous == no_buffer) break;
      if (previous == write.initial) {
        claim(chain, write);
        return;
      }
      chain.push_back(previous);
    }
    // No chain leads back, but the old value may be dead by the time the new one is made.
    if (producers_[final] > std::max(last_check_, last_[write.initial])) claim({final}, write);
  }

  void reuse_arena_buffers() {
    for (int index = 0; index < std::ssize(schedule_->steps); ++index) {
      for (const BufferId output : schedule_->steps[index].outputs) {
        if (schedule_->buffers[output].home != Home::arena || merged_into_[output] != output)
          continue;
        const BufferId input = dying_input(index, output, no_buffer);
        if (input == no_buffer) continue;
        is_taken_[input] = true;
        merged_into_[output] = merged_into_[input];
      }
    }
  }

  void rename_buffers() {
    for (Step& step : schedule_->steps) {
      for (Schedule::Place& input : step.inputs) input.buffer = merged_into_[input.buffer];
      for (BufferId& output : step.outputs) output = merged_into_[output];
    }
  }

 private:
  // An input that the step may overwrite with `output`, and that nothing reads later: `preferred`
  // if it is one, otherwise an arena buffer that nothing else has taken.
  BufferId dying_input(int index, BufferId output, BufferId preferred) const {
    const Step& step = schedule_->steps[index];
    BufferId found = no_buffer;
    for (const Kernel::Overwrite pair : step.overwrites) {
      const BufferId input = step.inputs[pair.input].buffer;
      if (step.outputs[pair.output] != output || last_[input] != index || is_taken_[input])
        continue;
      if (input == preferred) return input;
      if (schedule_->buffers[input].home == Home::arena && found == no_buffer) found = input;
    }
    return found;
  }

  void claim(const std::vector<BufferId>& chain, Schedule::Write& write) {
    write.may_overwrite = true;
    for (const BufferId buffer : chain) {
      is_taken_[buffer] = true;
      merged_into_[buffer] = chain.front();
    }
  }

  Schedule* schedule_;
  std::vector<int> last_;
  std::vector<int> producers_;
  std::vector<bool> is_taken_;
  std::vector<BufferId> merged_into_;
  int last_check_ = -1;
};

}  // namespace

void reuse_in_place(Schedule& schedule) {
  InPlace pass(schedule);
  for (Schedule::Write& write : schedule.writes) pass.update_in_own_memory(write);
  pass.reuse_arena_buffers();
  pass.rename_buffers();
}

}  // namespace tandem::detail
