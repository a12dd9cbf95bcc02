#include <numeric>

#include "tandem/graph/internal/schedule.h"

namespace tandem::detail {
namespace {

class InPlace {
 public:
  explicit InPlace(Schedule& schedule)
      : schedule_(&schedule),
        is_taken_(schedule.buffers.size()),
        merged_into_(schedule.buffers.size()) {
    std::iota(merged_into_.begin(), merged_into_.end(), 0);
    for (int index = 0; index < std::ssize(schedule.steps); ++index) {
      if (schedule.steps[index].may_fail) last_check_ = index;
    }
  }

  // Walks back from the final value, through steps that can each work in place, to one that can
  // take over the Variable's buffer. So several assign_slices cost only their slices. Before
  // the last check, each must also be a step that can be undone.
  void update_in_own_memory(Schedule::Write& write) {
    const BufferId final = write.final.place.buffer;
    if (buffer(final).home != Home::result || buffer(final).spec != write.final.spec ||
        is_taken_[final])
      return;
    const int last_check = write.variable != nullptr ? last_check_ : -1;
    std::vector<BufferId> chain{final};
    for (int index = buffer(final).first; index > last_check || can_undo(index);
         index = buffer(chain.back()).first) {
      const BufferId previous = dying_input(index, chain.back(), write.initial);
      if (previous == no_buffer) break;
      if (previous == write.initial) {
        claim(chain, write);
        return;
      }
      chain.push_back(previous);
    }
    // No chain leads back, but the old value may be dead by the time the new one is made.
    if (buffer(final).first > std::max(last_check, buffer(write.initial).last))
      claim({final}, write);
  }

  // The other steps write to memory that no one sees after a failure, and that may be reused.
  void keep_needed_undos() {
    for (Schedule::Step& step : schedule_->steps) {
      if (step.undo != nullptr && !is_taken_[step.outputs[0]]) step.undo = nullptr;
    }
  }

  void reuse_arena_buffers() {
    for (int index = 0; index < std::ssize(schedule_->steps); ++index) {
      for (const BufferId output : schedule_->steps[index].outputs) {
        if (buffer(output).home != Home::arena || merged_into_[output] != output) continue;
        const BufferId input = dying_input(index, output, no_buffer);
        if (input == no_buffer) continue;
        is_taken_[input] = true;
        merged_into_[output] = merged_into_[input];
      }
    }
  }

  void rename_buffers() {
    for (Schedule::Step& step : schedule_->steps) {
      for (Schedule::Place& input : step.inputs) input.buffer = merged_into_[input.buffer];
      for (BufferId& output : step.outputs) output = merged_into_[output];
    }
  }

 private:
  const Schedule::Buffer& buffer(BufferId id) const { return schedule_->buffers[id]; }
  bool can_undo(int index) const { return index >= 0 && schedule_->steps[index].undo != nullptr; }

  // An input that the step may overwrite with `output`, and that nothing reads later: `preferred`
  // if it is one, otherwise an arena buffer that nothing else has taken.
  BufferId dying_input(int index, BufferId output, BufferId preferred) const {
    const Schedule::Step& step = schedule_->steps[index];
    BufferId found = no_buffer;
    for (const Kernel::Overwrite pair : step.overwrites) {
      const BufferId input = step.inputs[pair.input].buffer;
      if (step.outputs[pair.output] != output || buffer(input).last != index || is_taken_[input])
        continue;
      if (input == preferred) return input;
      if (buffer(input).home == Home::arena && found == no_buffer) found = input;
    }
    return found;
  }

  void claim(const std::vector<BufferId>& chain, Schedule::Write& write) {
    write.may_overwrite = true;
    for (const BufferId id : chain) {
      is_taken_[id] = true;
      merged_into_[id] = chain.front();
    }
  }

  Schedule* schedule_;
  std::vector<bool> is_taken_;
  std::vector<BufferId> merged_into_;
  int last_check_ = -1;
};

}  // namespace

void reuse_in_place(Schedule& schedule) {
  InPlace pass(schedule);
  for (Schedule::Write& write : schedule.writes) pass.update_in_own_memory(write);
  pass.keep_needed_undos();
  pass.reuse_arena_buffers();
  pass.rename_buffers();
  find_lifetimes(schedule);
}

}  // namespace tandem::detail
