#include "tandem/runtime/internal/text.h"

#include <array>
#include <bit>

#include "tandem/runtime/internal/format.h"

namespace tandem::detail {
namespace {

struct Character {
  uint32_t code = 0;
  size_t bytes = 0;  // 0 if it is not UTF-8.
};

Character first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t bytes = std::countl_one(lead);
  if (bytes == 0) return {lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return {};
  uint32_t code = lead & (0x7fU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if (std::countl_one(static_cast<uint8_t>(next)) != 1) return {};
    code = (code << 6U) | (static_cast<uint8_t>(next) & 0x3fU);
  }
  constexpr std::array least{0x80U, 0x800U, 0x10000U};
  const bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < least[bytes - 2] || code > 0x10ffff || is_surrogate) return {};
  return {code, bytes};
}

}  // namespace

bool is_control(uint32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

std::string escaped(std::string_view text, std::string (*escape)(uint32_t code)) {
  std::string result;
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    const std::string replacement =
        bytes == 0 ? fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0])) : escape(code);
    result += replacement.empty() ? text.substr(0, bytes) : std::string_view(replacement);
    text.remove_prefix(bytes == 0 ? 1 : bytes);
  }
  return result;
}

std::string printable(std::string_view text) {
  return escaped(text, [](uint32_t code) -> std::string {
    if (!is_control(code)) return "";
    if (code == '\n') return "\\n";
    return code < 0x80 ? fmt::format("\\x{:02x}", code) : fmt::format("\\u{:04x}", code);
  });
}

}  // namespace tandem::detail
