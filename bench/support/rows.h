// What the commands' result rows share.
#pragma once

#include "tandem/bench/study/internal/output.h"
#include "tandem/bench/support/session.h"
#include "tandem/ops/window.h"

namespace tandem::bench {

/// The flags that let a row be matched with another run's.
decltype(StudyOptions::settings) settings_of(const Session& session,
                                             const std::string& weights = "");
/// Its task is "infer", and its trace scope "step", until they are replaced.
Json settings_row(const std::string& workload, Mode mode, const Session& session,
                  const std::string& weights = "");

/// As `--image-size` takes it.
std::string size_text(Size2d size);

void print_json(const Json& rows);
/// The rows with `--json`, or else the machine and `tables`.
void print_results(const Session& session, const Json& rows, const std::string& tables);

}  // namespace tandem::bench
