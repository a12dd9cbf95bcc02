// `bench` with no command: a few workloads, in every mode.
#pragma once

#include "tandem/bench/support/session.h"

namespace tandem::bench {

void tour(const Session& session);

}  // namespace tandem::bench
