// `bench run`: times one workload in each mode.
#pragma once

#include "tandem/bench/support/outputs.h"
#include "tandem/bench/workloads/workloads.h"

namespace tandem::bench {

struct RunOptions {
  WorkloadOptions workload;
  std::vector<std::string> outputs;
  std::string save_case;
  std::string dump_graph;
  bool overwrites = false;
};

void run_command(const RunOptions& options, const Session& session);
Files files_of(const RunOptions& options, const Session& session);

}  // namespace tandem::bench
