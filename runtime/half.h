// The two 16-bit float types. They only store: arithmetic happens in f32.
#pragma once

#include <bit>
#include <cstdint>

namespace tandem {

/// IEEE binary16. Conversion from float rounds to nearest, ties to even.
struct Half {
  uint16_t bits = 0;

  Half() = default;
  explicit Half(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7fffffffU;
    uint32_t result = 0;
    if (magnitude >= 0x47800000U) {  // 65536 or more, infinity, NaN
      result = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
    } else if (magnitude < 0x38800000U) {
      // Subnormal. It is rounded in integers, as floats would follow the rounding mode.
      const uint32_t shift = 126U - (magnitude < 0x32800000U ? 101U : magnitude >> 23U);
      const uint32_t digits = (magnitude & 0x7fffffU) | 0x800000U;
      result = (digits + (1U << (shift - 1)) - 1 + ((digits >> shift) & 1U)) >> shift;
    } else {
      result = (magnitude - 0x38000000U + 0xfffU + ((magnitude >> 13U) & 1U)) >> 13U;
    }
    bits = static_cast<uint16_t>(result | ((word >> 16U) & 0x8000U));
  }

  operator float() const {
    const uint32_t magnitude = bits & 0x7fffU;
    uint32_t word = (magnitude << 13U) + 0x38000000U;
    if (magnitude >= 0x7c00U) word |= 0x7f800000U;
    if (magnitude < 0x400U)
      word = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return std::bit_cast<float>(word | ((bits & 0x8000U) << 16U));
  }
};

/// The upper half of an f32. Conversion from float rounds to nearest, ties to even.
struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const bool is_nan = (word & 0x7fffffffU) > 0x7f800000U;
    const uint32_t rounded = is_nan ? word | 0x400000U : word + 0x7fffU + ((word >> 16U) & 1U);
    bits = static_cast<uint16_t>(rounded >> 16U);
  }

  operator float() const { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16U); }
};

}  // namespace tandem
