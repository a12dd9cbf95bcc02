// A planned graph on a device: its launches are recorded once, and each call replays them.
//
// A recording holds addresses, and every operand is used where it lies. When one has moved, the
// launches that use it are updated. A library's call cannot be, so it is recorded again, or left
// out of the recording if its operand is an argument or a result. Only an operand that keeps
// moving, and would cost more in these ways than a copy does, gets a buffer of its own.
//
// Checks do not hold up the steps behind them. One that fails halts those on the device, so no
// Variable changes, and the call throws once it has queued them.
#pragma once

#include <mutex>

#include "tandem/graph/internal/arena_kernel.h"
#include "tandem/runtime/internal/recorded_steps.h"

namespace tandem::detail {

class CapturedArena {
 public:
  /// `kernel` runs `schedule`, and must outlive this.
  CapturedArena(const ArenaKernel& kernel, const Schedule& schedule);

  /// `pointers` has the kernel's inputs, then its outputs.
  void run(void* const* pointers);

 private:
  struct Operand {
    int64_t bytes;
    bool is_passed;               // It is an argument or a result, so it is expected to move.
    std::vector<int> steps = {};  // That use it.
    int restlessness = 0;         // Rises when it moves, and falls with each call.
    Tensor own = {};
  };

  struct Step {
    bool may_fail, has_bodies, writes_variable;
    Survey survey = {};
    bool needs_host = false;  // It waits for values, or steers a loop or a branch.
    bool can_update = false;
    bool is_left_out = false;
    bool has_moved = false;  // An operand has, since the step was recorded or updated.
  };

  // Steps [begin, end).
  struct Stretch {
    int begin, end;
    bool awaits_verdict;  // Before it runs.
    bool is_recorded = false, has_checks = false;
    std::unique_ptr<RecordedSteps> recording = nullptr;
  };

  /// True if a library is about to meet an alignment that may be new to it.
  bool settle(size_t index, void* address);
  bool is_cheaper_to_copy(const Operand& operand) const;
  void run_one_by_one();
  void divide_into_stretches();
  void run_stretch(Stretch& stretch);
  void run_guarded(int step);

  const ArenaKernel* kernel_;
  Device device_;
  Accelerator* backend_;
  size_t inputs_;
  std::vector<Operand> operands_;  // The arena is last.
  std::vector<void*> addresses_;
  std::vector<Step> steps_;
  std::vector<Stretch> stretches_;
  std::unique_ptr<Verdict> verdict_;  // Null if no check may be deferred.
  int first_deferred_ = INT32_MAX;
  StepRunner run_step_, run_guarded_;
  bool is_surveyed_ = false;
  std::mutex mutex_;
};

}  // namespace tandem::detail
