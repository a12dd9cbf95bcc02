// `bench classify`: prints the five best classes of each picture.
#pragma once

#include "tandem/bench/support/outputs.h"
#include "tandem/bench/workloads/models.h"

namespace tandem::bench {

struct ClassifyOptions {
  std::vector<std::string> images;
  ModelOptions model;
  std::string labels;
};

void classify_command(const ClassifyOptions& options, const Session& session);
Files files_of(const ClassifyOptions& options, const Session& session);

}  // namespace tandem::bench
