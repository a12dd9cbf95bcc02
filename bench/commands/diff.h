// `bench diff`: fails if a result got slower or larger.
#pragma once

#include "tandem/bench/support/session.h"

namespace tandem::bench {

struct DiffOptions {
  std::vector<std::string> results;  ///< The old file and the new one.
  double tolerance = 0.05;
};

void diff_command(const DiffOptions& options, const Session& session);

}  // namespace tandem::bench
