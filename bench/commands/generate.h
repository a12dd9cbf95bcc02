// `bench generate`: streams a language model's continuation of a prompt, and times it.
#pragma once

#include "tandem/bench/support/outputs.h"
#include "tandem/bench/support/session.h"

namespace tandem::bench {

struct GenerateCommandOptions {
  std::string folder;
  std::string prompt;
  std::optional<int64_t> tokens;
  std::optional<double> temperature;
  int64_t top_k = 0;
  double top_p = 1;
  bool scores = false;
};

void generate_command(const GenerateCommandOptions& options, const Session& session);
Files files_of(const GenerateCommandOptions& options, const Session& session);

}  // namespace tandem::bench
