// `bench compare`: hands over to peers/compare.py, which drives this program and the other
// frameworks in turn.
#pragma once

#include "tandem/bench/support/session.h"

namespace tandem::bench {

struct CompareOptions {
  std::string python;
  std::vector<std::string> passed_on;
};

void compare_command(const CompareOptions& options, const Session& session);

}  // namespace tandem::bench
