#pragma once

#include <nlohmann/json.hpp>

namespace tandem::detail {

/// Throws a json::exception, also for text that nests over 16 deep or has over 2^21 names and
/// values, which would take far more memory than its length.
nlohmann::json parse_json(std::string_view text);

}  // namespace tandem::detail
