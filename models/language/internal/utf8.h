// Steps through UTF-8, and writes any byte as one printable character, as GPT-2 does.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tandem::detail {

/// These two take valid text that is not empty.
inline std::string_view first_letter(std::string_view text) {
  return text.substr(0, std::max(std::countl_one(static_cast<uint8_t>(text[0])), 1));
}
inline std::string_view last_letter(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && std::countl_one(static_cast<uint8_t>(text[start])) == 1) --start;
  return text.substr(start);
}

/// The longest start of a text that is a character, or the start of one; or else its first byte.
struct Utf8Start {
  enum class Kind : uint8_t { whole, cut_off, invalid };
  size_t bytes;
  Kind kind;
};
Utf8Start utf8_start(std::string_view text);

/// Throws, with the place, unless all of it is valid.
void require_utf8(std::string_view text);

/// The letter that stands for `byte` in a vocabulary.
std::string_view letter_of_byte(uint8_t byte);
std::optional<uint8_t> byte_of_letter(std::string_view letter);

}  // namespace tandem::detail
