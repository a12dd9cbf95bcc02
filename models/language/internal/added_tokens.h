// Tokens that are found in the text as they stand, before it is cut into words.
#pragma once

#include <map>

#include "tandem/models/language/internal/byte_pairs.h"
#include "tandem/models/language/internal/pattern.h"

namespace tandem::detail {

class AddedTokens {
 public:
  struct Token {
    std::string text;
    bool is_special, is_whole_word, strips_left, strips_right, is_normalized;
  };
  using Visitor = std::function<void(std::string_view)>;

  /// From tokenizer.json's `added_tokens`.
  AddedTokens(const Setting& list, const BytePairs& vocabulary);

  /// Null for any other id.
  const Token* find(int64_t id) const;

  /// Appends their ids, and hands each text between them to `encode_rest`, all in order.
  void encode(std::string_view text, std::vector<int64_t>& ids, const Visitor& encode_rest) const;

 private:
  /// Texts and their ids, sorted.
  using Sought = std::vector<std::pair<std::string, int64_t>>;

  static const Sought::value_type* longest_at(const Sought& sought, std::string_view text);
  void split(const Sought& sought, std::string_view text, std::vector<int64_t>& ids,
             const Visitor& encode_rest) const;

  std::map<int64_t, Token> tokens_;
  Sought raw_, normalized_;
  Pattern space_{R"(\s)"}, word_letter_{R"([\w\p{Join_Control}])"};
};

}  // namespace tandem::detail
