#pragma once

#include <nlohmann/json.hpp>

#include "tandem/models/io/internal/names.h"

namespace tandem::detail {

/// Throws a json::exception, also for text that nests over 16 deep or has over 2^21 names and
/// values, which would take far more memory than its length.
nlohmann::json parse_json(std::string_view text);

template <class Json>
void make_utf8(Json& value) {
  if (value.is_string()) value = as_utf8(value.template get_ref<const std::string&>());
  if (!value.is_structured()) return;
  for (Json& item : value) make_utf8(item);
}

/// Strings that are not UTF-8 stay apart, and none controls a terminal.
template <class Json>
std::string json_text(Json value, int indent = -1) {
  make_utf8(value);
  return printable_json(value.dump(indent, ' ', false, Json::error_handler_t::replace));
}

}  // namespace tandem::detail
