// How an Accelerator runs the steps of a graph: surveyed, recorded, and behind checks.
#pragma once

#include "tandem/runtime/internal/backend.h"

namespace tandem::detail {

/// What a step of a graph does on the device.
struct Survey {
  int launches = 0;  ///< Of the back end's own kernels.
  /// It also calls a library, copies or fills. Such work can be neither updated nor halted.
  bool has_other_work = false;
  bool can_defer = false;  ///< It checks values, and can leave the error to a Verdict.
};

/// Steps that are queued all at once, with the addresses that they were recorded with.
class RecordedSteps : Pinned {
 public:
  virtual ~RecordedSteps() = default;

  virtual void replay() = 0;
  /// Gives later replays the addresses that `run(step)` would use now, and queues nothing. If it
  /// gives false, the recording is of no more use.
  virtual bool update(int step, const StepRunner& run) = 0;
};

/// The outcome of a graph's checks. It is reached on the device, so that the steps after a check
/// can be queued before the host knows it.
class Verdict : Pinned {
 public:
  virtual ~Verdict() = default;

  /// A check in `run(step)` does not wait, and once one has failed, no launch in it does anything.
  virtual void guard(int step, const StepRunner& run) = 0;
  /// Notes this place in the queue, behind some checks.
  virtual void mark() = 0;
  /// Waits until the device has passed the mark, and throws the error of the first failed check.
  virtual void await() = 0;
};

}  // namespace tandem::detail
