// `bench suite eager`: the benchmarks of TensorFlow 1's eager examples, ResNet50 and DenseNet.
#pragma once

#include "tandem/bench/suites/suite.h"

namespace tandem::bench {

struct EagerSuiteOptions {
  SuiteSizes sizes;
  SuiteChoice choice;
  std::vector<std::string> labels;
};

void eager_suite(const EagerSuiteOptions& options, const Session& given);

}  // namespace tandem::bench
