// A name may be any bytes, but the files that store names hold only UTF-8.
#pragma once

#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/text.h"

namespace tandem::detail {

/// Each byte that is not part of a UTF-8 character becomes an escape such as `\xe9`.
inline std::string as_utf8(std::string_view text) {
  return escaped(text, [](uint32_t) { return std::string(); });
}

/// The same for a class's name, with a warning that names its `source` if any byte is escaped.
inline std::string class_name(std::string_view name, std::string_view source) {
  std::string result = as_utf8(name);
  if (result != name)
    warn(fmt::format("{}: a name is not UTF-8, so the class is called {}", source, result));
  return result;
}

/// Writes control characters as escapes within the strings of a JSON text, which keeps its meaning.
inline std::string printable_json(std::string_view json) {
  return escaped(json, [](uint32_t code) {
    return is_control(code) && code != '\n' ? fmt::format("\\u{:04x}", code) : std::string();
  });
}

}  // namespace tandem::detail
