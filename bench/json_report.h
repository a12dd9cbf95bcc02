// The one object that `--json` prints.
#pragma once

#include <nlohmann/json.hpp>

#include <string>

#include "tandem/bench/flags.h"

namespace tandem::bench {

using Json = nlohmann::ordered_json;

/// The settings that let a row be matched with another run's.
Json settings_row(const std::string& workload, Mode mode, const Flags& flags);

void print_json(const Json& results);

}  // namespace tandem::bench
