// `bench export`: writes a model as an ONNX or a Darknet file.
#pragma once

#include "tandem/bench/support/outputs.h"
#include "tandem/bench/workloads/models.h"

namespace tandem::bench {

struct ExportOptions {
  ModelOptions model;
  std::string output;
  std::optional<int64_t> batch;
  std::map<std::string, int64_t> dims;
  bool overwrites = false;
};

void export_command(const ExportOptions& options, const Session& session);
Files files_of(const ExportOptions& options, const Session& session);

}  // namespace tandem::bench
