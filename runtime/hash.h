#pragma once

#include <cstdint>

namespace tandem::detail {

/// Folds `word` into a running hash. Every bit of the word reaches the low bits after two rounds.
constexpr uint64_t hash_mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
  return hash ^ (hash >> 32U);
}

}  // namespace tandem::detail
