// Names and paths are any bytes, but a terminal shows only UTF-8, and obeys some of that.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tandem::detail {

/// Whether it would move the cursor, end the line or turn its direction.
bool is_control(uint32_t code);

/// Each byte that is not part of a UTF-8 character becomes an escape such as `\xe9`. `escape` gives
/// a character's replacement, or nothing to keep it.
std::string escaped(std::string_view text, std::string (*escape)(uint32_t code));

/// With escapes for those bytes, and for control characters.
std::string printable(std::string_view text);

}  // namespace tandem::detail
