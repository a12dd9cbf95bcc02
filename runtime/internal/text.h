// Names and paths are any bytes, but JSON holds only UTF-8, and a terminal obeys some of that.
#pragma once

#include <string>
#include <string_view>

namespace tandem::detail {

/// Each byte that is not part of a UTF-8 character becomes an escape such as `\xe9`.
std::string as_utf8(std::string_view text);

/// The same for a class's name, with a warning that names its `source` if any byte is escaped.
std::string class_name(std::string_view name, std::string_view source);

/// As `as_utf8`, and also escapes what would move the cursor, end the line or turn its direction.
std::string printable(std::string_view text);

/// Writes those characters as escapes within the strings of a JSON text, which keeps its meaning.
std::string printable_json(std::string_view json);

}  // namespace tandem::detail
