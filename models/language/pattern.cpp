#include "tandem/models/language/internal/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <cctype>

#include "tandem/models/language/internal/utf8.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {
namespace {

std::string pcre2_message(int error) {
  std::array<PCRE2_UCHAR, 200> text{};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

bool is_ascii_alphanumeric(char letter) {
  return static_cast<uint8_t>(letter) < 0x80 && std::isalnum(letter) != 0;
}

// The engines' shorthands differ at the edges: PCRE2's \s takes U+180E, and its \w few marks.
std::string translated_escape(std::string_view escape, bool is_in_class) {
  std::string word = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
  if (!is_in_class) word += "²³¹¼½¾";  // There, Oniguruma asks a table of Latin-1.
  const char letter = escape.back();
  if (letter == 's') return R"(\p{White_Space})";
  if (letter == 'S') return R"(\P{White_Space})";
  if (letter == 'w') return is_in_class ? word : "[" + word + "]";
  if (letter == 'W' && !is_in_class) return "[^" + word + "]";
  if (is_ascii_alphanumeric(letter) && escape.find_first_of("dDfnrtAz") == std::string_view::npos)
    fail("{} is not supported", escape);
  return std::string(escape);
}

// PCRE2 takes a script's bare name for every character that is used with it, such as punctuation.
std::string translated_property(std::string_view element) {
  const size_t name = element.starts_with("\\p{^") || element.starts_with("\\P{^") ? 4 : 3;
  std::string script = std::string(element).insert(name, "sc:");
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(script.c_str()), script.size(), PCRE2_UTF, &error,
                    &offset, nullptr),
      pcre2_code_free);
  return code ? script : std::string(element);
}

// How much of `rest`'s start is one element.
size_t element_length(std::string_view rest) {
  for (const std::string_view braced : {"\\p{", "\\P{", "\\x{"}) {
    if (rest.starts_with(braced)) return std::min(rest.find('}'), rest.size() - 1) + 1;
  }
  return rest[0] == '\\' ? 2 : 1;
}

bool opens_shared_group(std::string_view rest) {
  constexpr auto openings =
      std::to_array<std::string_view>({"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"});
  return std::ranges::any_of(openings, [&](auto opening) { return rest.starts_with(opening); });
}

std::string in_pcre2_syntax(std::string_view source) {
  std::string result;
  int classes = 0;  // How many are open. Those within another are merged into it.
  for (std::string_view rest = source; !rest.empty();) {
    const std::string_view element = rest.substr(0, element_length(rest));
    const bool differs =
        classes > 0
            ? rest.starts_with("&&") || rest.starts_with("[^") || rest.starts_with("[:")
            : rest.starts_with("}+") || rest.starts_with("}?") || rest.starts_with("{,") ||
                  rest.starts_with("(*") || rest.starts_with("[]") || rest.starts_with("[^]") ||
                  (rest.starts_with("(?") && !opens_shared_group(rest));
    if (differs) fail("{} is not supported", rest.substr(0, 2));
    rest.remove_prefix(element.size());
    const int before = classes;
    classes = std::max(classes + (element == "[" ? 1 : element == "]" ? -1 : 0), 0);
    if (classes != before && std::min(classes, before) > 0) continue;
    if (element.starts_with("\\p{") || element.starts_with("\\P{")) {
      result += translated_property(element);
    } else {
      result +=
          element.size() == 2 ? translated_escape(element, classes > 0) : std::string(element);
    }
  }
  return result;
}

}  // namespace

// PCRE2's compiler to machine code is left off: its pages are writable and executable at once.
Pattern::Pattern(std::string_view source) {
  const std::string own = in_pcre2_syntax(source);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(own.c_str()), own.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr);
  if (code == nullptr) fail("{}", pcre2_message(error));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
}

Pattern Pattern::literal(std::string_view text) {
  std::string source;
  for (const char letter : text) {
    if (static_cast<uint8_t>(letter) < 0x80 && !is_ascii_alphanumeric(letter)) source += '\\';
    source += letter;
  }
  return Pattern(source);
}

void Pattern::for_each_match(std::string_view text,
                             const std::function<void(size_t, size_t)>& visit) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> limits(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (!match || !limits) throw std::bad_alloc();
  pcre2_set_match_limit(limits.get(), std::min<size_t>(10'000 + (32 * text.size()), UINT32_MAX));
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  std::optional<size_t> last_end;
  for (size_t at = 0; at < text.size();) {
    const int status = pcre2_match(static_cast<const pcre2_code*>(code_.get()),
                                   reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                                   PCRE2_NO_UTF_CHECK, match.get(), limits.get());
    if (status == PCRE2_ERROR_NOMATCH) return;
    if (status < 0) fail("the tokenizer's pattern fails on this text ({})", pcre2_message(status));
    if (bounds[0] == bounds[1] && last_end == bounds[1]) {
      at += first_letter(text.substr(at)).size();
    } else {
      visit(bounds[0], bounds[1]);
      last_end = at = bounds[1];
    }
  }
}

bool Pattern::is_found_in(std::string_view text) const {
  bool is_found = false;
  for_each_match(text, [&](size_t, size_t) { is_found = true; });
  return is_found;
}

}  // namespace tandem::detail
