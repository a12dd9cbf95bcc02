#include "tandem/models/language/internal/utf8.h"

#include "tandem/runtime/internal/format.h"

namespace tandem::detail {
namespace {

// Printable bytes of Latin-1 stand for themselves, and the other 68 take the codes from 256 on.
struct ByteLetters {
  std::array<std::string, 256> letters;
  std::array<std::optional<uint8_t>, 256 + 68> bytes;

  ByteLetters() {
    for (unsigned byte = 0, spare = 256; byte < 256; ++byte) {
      const bool is_printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
      const unsigned code = is_printable ? byte : spare++;
      bytes[code] = byte;
      if (code >= 0x80) letters[byte] += static_cast<char>(0xc0U | (code >> 6U));
      letters[byte] += static_cast<char>(code < 0x80 ? code : 0x80U | (code & 0x3fU));
    }
  }
};

const ByteLetters& byte_letters() {
  static const ByteLetters table;
  return table;
}

}  // namespace

Utf8Start utf8_start(std::string_view text) {
  using enum Utf8Start::Kind;
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {1, whole};
  if (lead < 0xc2 || lead > 0xf4) return {1, invalid};
  // The second byte's range excludes overlong forms, surrogates and codes past U+10FFFF.
  uint8_t least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  uint8_t most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  const size_t bytes = std::countl_one(lead);
  for (size_t i = 1; i < bytes; ++i, least = 0x80, most = 0xbf) {
    if (i == text.size()) return {i, cut_off};
    const auto next = static_cast<uint8_t>(text[i]);
    if (next < least || next > most) return {i, invalid};
  }
  return {bytes, whole};
}

void require_utf8(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const auto [bytes, kind] = utf8_start(text.substr(at));
    if (kind != Utf8Start::Kind::whole)
      fail("the text is not UTF-8, from byte {} on; convert it to UTF-8", at);
    at += bytes;
  }
}

std::string_view letter_of_byte(uint8_t byte) { return byte_letters().letters[byte]; }

std::optional<uint8_t> byte_of_letter(std::string_view letter) {
  if (letter.size() > 2) return std::nullopt;
  unsigned code = static_cast<uint8_t>(letter[0]);
  if (letter.size() == 2) code = ((code & 0x1fU) << 6U) | (static_cast<uint8_t>(letter[1]) & 0x3fU);
  const auto& bytes = byte_letters().bytes;
  return code < bytes.size() ? bytes[code] : std::nullopt;
}

}  // namespace tandem::detail
