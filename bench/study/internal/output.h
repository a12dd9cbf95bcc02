// Results as text and as JSON.
#pragma once

#include <nlohmann/json.hpp>

#include <span>
#include <string>

#include "tandem/bench/study/study.h"

namespace tandem::bench {

using Json = nlohmann::ordered_json;

/// The one object that `--json` prints.
std::string report_json(const Json& rows);
Json rows_of(const Study& study);

/// A row for each mode of each study.
std::string timing_table(std::span<const Study> studies);

}  // namespace tandem::bench
