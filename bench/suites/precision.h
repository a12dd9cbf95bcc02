// `bench suite precision`: 32 bits against 16, as in u39kun's deep-learning-benchmark, in both data
// formats.
#pragma once

#include "tandem/bench/suites/suite.h"

namespace tandem::bench {

struct PrecisionSuiteOptions {
  SuiteSizes sizes;
  SuiteChoice choice;
};

void precision_suite(const PrecisionSuiteOptions& options, const Session& session);

}  // namespace tandem::bench
