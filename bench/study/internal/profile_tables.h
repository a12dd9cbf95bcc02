// What a profile finds for each op, module and kernel.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tandem/runtime/profiler.h"

namespace tandem::bench {

/// The share of one op or one module, per iteration.
struct ProfileRow {
  std::string name;
  double calls = 0;
  double kernel_s = 0;
  double overhead_s = 0;
  double bytes = 0;
  double flops = 0;
  double launch_s = 0;  ///< On a device: the host's time in starting the kernels.
  /// On the CPU: the least time that its FLOPs, its bytes, and the slower of those two for each
  /// call would take at the machine's limits.
  double arithmetic_limit_s = 0, memory_limit_s = 0, limit_s = 0;
};

/// What the CPU did at best, on the profile's threads. Empty on another device.
struct MachineLimits {
  double flops_per_s = 0;
  /// By the size of the block that was read: from one that fits L1, up to what the step touches.
  std::map<int64_t, double> bytes_per_s;
};

struct ProfileTables {
  /// The largest first.
  std::vector<ProfileRow> eager_ops, eager_modules, graph_ops;
  /// Each step of the graph on its own, under its number, op and module.
  std::vector<ProfileRow> graph_kernels;
  MachineLimits limits;
  /// One iteration of each.
  std::vector<ProfileEvent> eager_events, graph_events;
};

}  // namespace tandem::bench
