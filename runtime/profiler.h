// Seeing, and slowing, what this thread dispatches. Unused, each costs an op one untaken branch.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tandem/runtime/device.h"

namespace tandem {

/// What an op must do, judged from its shapes.
struct Work {
  int64_t bytes = 0;  ///< Of its inputs and outputs, each element once.
  /// Two for a multiply-add; otherwise one for each element of its largest operand.
  int64_t flops = 0;
};

/// One eager op, or one kernel of a graph.
struct ProfileEvent {
  const char* op;
  std::string scope;  ///< Such as `layer1/0/conv1`.
  double start_s;     ///< From when the profiler began.
  double total_s;     ///< The whole dispatch, tape included.
  double kernel_s;    ///< The part in kernels, packing included. Queued kernels are not seen.
  Work work;
  /// On a device: the host's part in starting the kernels, whose own time is then the device's.
  double launch_s = 0;
};

/// Records this thread's ops while it lives. The cost of reading the clock is taken out of each.
class Profiler {
 public:
  Profiler();

  const std::vector<ProfileEvent>& events() const { return events_; }

  // The rest is for the executors, and may change in any release.
  double now() const;
  /// Calls `run()`, which runs kernels on `device`, and waits for them.
  void time_kernel(Device device, const std::function<void()>& run);
  /// Ends an event that began at `start`, and takes the kernel time added since the last one.
  /// If `end` is `start`, the event is all kernel.
  void finish(const char* op, const std::string& scope, double start, double end, Work work);

 private:
  double origin_;
  double clock_cost_ = 0;
  double kernel_ = 0, launch_ = 0;
  double waited_ = 0;  // For a device, beyond its kernels' time.
  int clock_reads_ = 0;
  std::string scope_;
  std::vector<ProfileEvent> events_;
  detail::Override<Profiler*> profiler_;
  detail::Override<std::string*> path_;
};

/// Spins for `seconds` in each op that this thread dispatches eagerly, to show what a heavier
/// framework would pay. 0 turns it off.
void set_dispatch_delay(double seconds);
double dispatch_delay();

}  // namespace tandem
