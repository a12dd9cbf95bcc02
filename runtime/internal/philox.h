#pragma once

#include <array>
#include <cstdint>

namespace tandem {

/// Philox-4x32 with ten rounds (Salmon et al., 2011): 128 random bits for each counter.
constexpr std::array<uint32_t, 4> philox(uint64_t key, uint64_t counter_high,
                                         uint64_t counter_low) {
  const auto low = [](uint64_t word) { return static_cast<uint32_t>(word); };
  const auto high = [](uint64_t word) { return static_cast<uint32_t>(word >> 32U); };
  std::array words{low(counter_low), high(counter_low), low(counter_high), high(counter_high)};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xd2511f53U} * words[0];
    const uint64_t second = uint64_t{0xcd9e8d57U} * words[2];
    words = {high(second) ^ words[1] ^ (low(key) + (round * 0x9e3779b9U)), low(second),
             high(first) ^ words[3] ^ (high(key) + (round * 0xbb67ae85U)), low(first)};
  }
  return words;
}

}  // namespace tandem
