// One workload's timings, and the two forms that `run` and the tour print them in.
#pragma once

#include <span>
#include <vector>

#include "tandem/bench/workloads.h"

namespace tandem::bench {

struct Timing {
  Flags flags;
  Workload workload;
  std::vector<study::Measurement> measurements;
};

/// Keeps neither the workload's inputs nor its model.
Timing time_workload(const Flags& flags, const TraceOptions& trace = {});

/// A table with one row for each mode, or the JSON.
void print_timings(std::span<const Timing> timings, bool as_json);

}  // namespace tandem::bench
