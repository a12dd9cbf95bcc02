// `bench suite keras`: the Keras application benchmark of TensorFlow's official models, which is
// `fit` on zeros.
#pragma once

#include "tandem/bench/suites/suite.h"

namespace tandem::bench {

struct KerasSuiteOptions {
  std::string model;
  SuiteSizes sizes;
  int64_t epochs = 2;
  std::optional<int64_t> images, train_images, eval_images;
  std::optional<int> gpus;
  bool is_eager = false, is_synthetic = true, distributes = false;
  std::vector<std::string> callbacks{"ExamplesPerSecondCallback", "LoggingMetricCallback"};
  std::string logger, log_dir, test_id;
};

void keras_suite(const KerasSuiteOptions& options, const Session& given);

}  // namespace tandem::bench
