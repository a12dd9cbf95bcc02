// A tokenizer's regular expression. Only pattern.cpp sees PCRE2.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

namespace tandem::detail {

/// Immutable, so threads may share one. Every text must be valid UTF-8.
class Pattern {
 public:
  /// `source` is in Oniguruma's syntax, as in tokenizer.json. Throws for what PCRE2 would take in
  /// another sense.
  explicit Pattern(std::string_view source);
  static Pattern literal(std::string_view text);

  /// Calls `visit(begin, end)` for each match, from the left. Throws if the pattern backtracks far
  /// more than the text is long.
  void for_each_match(std::string_view text,
                      const std::function<void(size_t, size_t)>& visit) const;
  bool is_found_in(std::string_view text) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace tandem::detail
