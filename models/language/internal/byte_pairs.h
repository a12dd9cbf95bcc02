// Byte-pair encoding: a vocabulary, and the merges that build a word's tokens from its letters.
#pragma once

#include <array>

#include "tandem/models/language/internal/json_settings.h"

namespace tandem::detail {

inline constexpr int64_t max_token_id = INT32_MAX;

class BytePairs {
 public:
  /// From tokenizer.json's `model`.
  explicit BytePairs(const Setting& model);

  int64_t size() const { return std::ssize(tokens_); }
  std::optional<int64_t> find(std::string_view token) const;
  /// Empty for an id that no token has.
  std::string_view token(int64_t id) const;

  /// Appends the ids of `word`, in O(n log n).
  void encode(std::string_view word, std::vector<int64_t>& ids) const;

 private:
  struct Token {
    std::string text;
    int32_t id;
  };
  struct Merge {
    std::pair<int32_t, int32_t> parts;
    int32_t rank, result;
  };

  void read_vocabulary(const Setting& vocabulary);
  void read_merges(const Setting& merges);
  const Merge* merge_of(int32_t left, int32_t right) const;
  std::vector<int32_t> letters_of(std::string_view word) const;

  // Sorted lists, which take a third of the memory of hash tables.
  std::vector<Token> tokens_;   // By text.
  std::vector<int32_t> by_id_;  // Places in `tokens_`.
  std::vector<Merge> merges_;   // By parts.
  std::array<std::optional<int64_t>, 256> byte_ids_;
  std::optional<int64_t> unknown_;
  bool fuses_unknown_, ignores_merges_;
};

}  // namespace tandem::detail
