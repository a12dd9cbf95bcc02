#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <vector>

#include "tandem/runtime/spec.h"

namespace tandem {

/// Says how a value was derived, so that a cache can find it again. It holds all of its parts, so
/// equal keys are equal derivations, which a hash could not promise. Copies are cheap.
class Key {
 public:
  Key();

  /// Each part is an integer, an enum, a Spec, a Key, or a list of them. One integer is a Key.
  template <class... Parts>
  explicit(sizeof...(Parts) != 1 || !(std::is_integral_v<Parts> && ...))
      Key(const Parts&... parts) {
    Words words;
    (append(words, parts), ...);
    take(std::move(words));
  }

  const std::vector<int64_t>& words() const { return *words_; }

  friend bool operator==(const Key& a, const Key& b) {
    return a.words_ == b.words_ || *a.words_ == *b.words_;
  }
  friend std::strong_ordering operator<=>(const Key& a, const Key& b);

 private:
  using Words = std::vector<int64_t>;

  template <class T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  static void append(Words& words, T word) {
    words.push_back(static_cast<int64_t>(word));
  }
  // The length comes first, so that no two sequences of parts give the same words.
  static void append(Words& words, const auto& list)
    requires requires { list.begin(); }
  {
    append(words, list.size());
    for (const auto& part : list) append(words, part);
  }
  static void append(Words& words, const Spec& spec);
  static void append(Words& words, const Key& key);
  void take(Words&& words);

  std::shared_ptr<const Words> words_;
};

}  // namespace tandem
