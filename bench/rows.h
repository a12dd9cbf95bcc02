// What the commands' result rows share.
#pragma once

#include "tandem/bench/flags.h"
#include "tandem/bench/study/internal/output.h"

namespace tandem::bench {

/// The flags that let a row be matched with another run's.
std::map<std::string, std::string> settings_of(const Flags& flags);
Json settings_row(const std::string& workload, Mode mode, const Flags& flags);

void print_json(const Json& rows);

/// The rows of a file that `--json` wrote, and its machine.
struct ResultFile {
  Json machine;
  Json rows;
};
ResultFile read_results(const std::string& path);

/// The settings in which two rows must agree to be measurements of the same thing.
Json identity_of(const Json& row);

}  // namespace tandem::bench
