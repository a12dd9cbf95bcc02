// `bench dispatch`: the cost of each op by size and mode, and of each stage of an eager call.
#pragma once

#include "tandem/bench/support/session.h"

namespace tandem::bench {

struct DispatchOptions {
  std::vector<std::string> ops;
  std::vector<int64_t> elements{1, 16, 256, 4096, 65536, 1048576};
};

void dispatch_command(const DispatchOptions& options, const Session& session);

}  // namespace tandem::bench
