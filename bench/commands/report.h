// `bench report`: one self-contained HTML page of charts, from result files.
#pragma once

#include "tandem/bench/support/outputs.h"
#include "tandem/bench/support/session.h"

namespace tandem::bench {

struct ReportOptions {
  std::vector<std::string> results;
  std::string output;
  bool overwrites = false;
};

void report_command(const ReportOptions& options, const Session& session);
Files files_of(const ReportOptions& options, const Session& session);

}  // namespace tandem::bench
