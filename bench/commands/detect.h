// `bench detect`: finds the objects in each picture.
#pragma once

#include "tandem/bench/support/outputs.h"
#include "tandem/bench/workloads/models.h"

namespace tandem::bench {

struct DetectOptions {
  std::vector<std::string> images;
  ModelOptions model;
  std::string labels;
  std::string anchors;
  SuppressionOptions suppression;
  std::string output;
  bool overwrites = false;
};

void detect_command(const DetectOptions& options, const Session& session);
Files files_of(const DetectOptions& options, const Session& session);

}  // namespace tandem::bench
