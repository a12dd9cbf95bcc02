// The one spelling of numbers that flags and stored settings take.
#pragma once

#include <charconv>
#include <cmath>
#include <optional>
#include <string_view>

namespace tandem::detail {

/// Decimal and finite, with a point before any fraction. Nothing but a sign and blanks may be
/// beside it.
template <class T>
std::optional<T> parse_number(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  text.remove_suffix(text.size() - (text.find_last_not_of(blanks) + 1));
  while (!text.empty() && blanks.find(text[0]) != std::string_view::npos) text.remove_prefix(1);
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || !std::isfinite(value)) return std::nullopt;
  return value;
}

}  // namespace tandem::detail
