// A planned graph on a device: its launches are recorded once, and each call replays them.
//
// A recording holds addresses. Weights keep theirs from call to call, and are used where they lie.
// Arguments and results do not, so they pass through buffers of their own. If another operand has
// moved, the graph is recorded again, and one that moves often gets such a buffer too.
#pragma once

#include <mutex>

#include "tandem/graph/internal/arena_kernel.h"
#include "tandem/runtime/internal/backend.h"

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
    int restlessness;  // Rises when it moves, and falls with each call.
    Tensor own = {};
  };

  // Steps [begin, end). One that needs the host cannot be recorded.
  struct Stretch {
    int begin, end;
    bool needs_host;
    std::function<void()> replay = nullptr;
  };

  void settle(size_t index, void* address);
  void run_stretch(Stretch& stretch, bool replays);

  const ArenaKernel* kernel_;
  Device device_;
  Accelerator* backend_;
  size_t inputs_;
  std::vector<Operand> operands_;  // The arena is last.
  std::vector<void*> addresses_;
  std::vector<Stretch> stretches_;
  bool has_run_ = false;
  std::mutex mutex_;
};

}  // namespace tandem::detail
