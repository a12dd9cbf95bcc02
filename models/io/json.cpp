#include "tandem/models/io/internal/json.h"

namespace tandem::detail {

// The parser's own callback could do this, but makes it quadratic.
nlohmann::json parse_json(std::string_view text) {
  constexpr int max_depth = 16;
  constexpr int max_items = 1 << 21;
  int depth = 0;
  int items = 0;
  bool is_quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '\\') ++i;
    if (letter == '"') is_quoted = !is_quoted;
    if (is_quoted) continue;
    if (letter == '[' || letter == '{') ++depth;
    if (letter == ']' || letter == '}') depth = std::max(depth - 1, 0);
    if (letter == '[' || letter == ',' || letter == ':') ++items;
    if (depth > max_depth || items > max_items) {
      throw nlohmann::json::other_error::create(0,
                                                depth > max_depth
                                                    ? "it nests too deeply; the limit is 16"
                                                    : "it has over 2^21 names and values",
                                                nullptr);
    }
  }
  return nlohmann::json::parse(text);
}

}  // namespace tandem::detail
