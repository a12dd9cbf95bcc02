// `bench profile`: shows where one workload's time goes.
#pragma once

#include "tandem/bench/support/outputs.h"
#include "tandem/bench/workloads/workloads.h"

namespace tandem::bench {

struct ProfileOptions {
  WorkloadOptions workload;
  std::string trace;
  bool overwrites = false;
};

void profile_command(const ProfileOptions& options, const Session& session);
Files files_of(const ProfileOptions& options, const Session& session);

}  // namespace tandem::bench
