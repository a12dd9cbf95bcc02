#pragma once

#include <cstdint>

namespace tandem::detail {

/// Folds `word` into a running hash, in one multiply. A word equal to the hash cancels it, so use
/// this only for small words, or where a match is then checked.
constexpr uint64_t quick_mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
  return hash ^ (hash >> 32U);
}

inline constexpr uint64_t unique_hash_bit = uint64_t{1} << 63U;

/// Of a word of up to 63 bits. Each step can be undone, so no two words have the same.
constexpr uint64_t unique_hash(uint64_t word) {
  word = (word * 0x9e3779b97f4a7c15U) & ~unique_hash_bit;
  return (word ^ (word >> 32U)) | unique_hash_bit;
}

/// Folds in any word, other hashes included, well enough for the result to serve as a seed.
constexpr uint64_t hash_mix(uint64_t hash, uint64_t word) {
  const uint64_t scrambled = quick_mix(quick_mix(hash, 0xd6e8feb86659fd93U), 0xa0761d6478bd642fU);
  return quick_mix(quick_mix(scrambled, word), 0xe7037ed1a0b428dbU);
}

}  // namespace tandem::detail
