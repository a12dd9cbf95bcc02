// `bench dqn`: trains a deep Q-network from scratch, once in each mode.
#pragma once

#include "tandem/bench/support/session.h"

namespace tandem::bench {

struct DqnOptions {
  std::string environment = "gridworld";
  std::optional<int> episodes;
  bool is_sliced = false;
  std::optional<int64_t> batch;
  std::string trace_scope = "step";
};

void dqn_command(const DqnOptions& options, const Session& session);

}  // namespace tandem::bench
