// `bench list`: the workloads and models, or one model's Variables.
#pragma once

#include "tandem/bench/support/outputs.h"
#include "tandem/bench/support/session.h"

namespace tandem::bench {

struct ListOptions {
  std::string model;
};

void list_command(const ListOptions& options, const Session& session);
Files files_of(const ListOptions& options, const Session& session);

}  // namespace tandem::bench
