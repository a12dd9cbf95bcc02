// Sums of four products of bytes in each 32-bit lane, as each instruction set gives them. They all
// reach the same integers. It is included in place of vectors.h.
#include "tandem/ops/cpu/stored_floats.h"
#include "tandem/ops/internal/blocks.h"

#undef TANDEM_X86_VECTORS
#define TANDEM_X86_VECTORS (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3)
#if TANDEM_X86_VECTORS
#include <cpuid.h>
#endif

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu_backend::HWY_NAMESPACE {

// The compiler's own vectors, since Highway's scalar target has none of bytes.
using Ints [[gnu::vector_size(4 * lanes)]] = int32_t;
using Words [[gnu::vector_size(4 * lanes)]] = uint32_t;
using Shorts [[gnu::vector_size(4 * lanes)]] = int16_t;
using HalfWords [[gnu::vector_size(4 * lanes)]] = uint16_t;

/// Each kind of dot product has this form. `Weights` is a line of codes, made ready for many rows.
/// This one takes them unsigned, as VNNI does, and in plain arithmetic is also the model of that.
template <DType Codes>
struct PlainDots {
  using Weights = Words;
  static HWY_INLINE Weights prepared(Words codes) {
    return Codes == i8 ? codes ^ 0x8080'8080U : codes;
  }
  static int32_t first_sum(int32_t sum_of_values) {
    return -(Codes == i8 ? 128 : blocks::q4_offset) * sum_of_values;
  }
  static HWY_INLINE Ints added(Ints sums, Weights weights, Words values) {
    const auto bytes = HalfWords(weights);
    const auto even = Words(Shorts(bytes & 255) * (Shorts(HalfWords(values) << 8) >> 8));
    const auto odd = Words(Shorts(bytes >> 8) * (Shorts(values) >> 8));
    return sums + (Ints(even << 16) >> 16) + (Ints(even) >> 16) + (Ints(odd << 16) >> 16) +
           (Ints(odd) >> 16);
  }
  static HWY_INLINE Ints finished(Ints sums) { return sums; }
};

#if TANDEM_X86_VECTORS

inline bool has_vnni() {
  unsigned a = 0;
  unsigned b = 0;
  unsigned c = 0;
  unsigned d = 0;
  __get_cpuid_count(7, lanes == 16 ? 0 : 1, &a, &b, &c, &d);
  return (lanes == 16 ? c & (1U << 11U) : a & (1U << 4U)) != 0;
}

/// In assembly, so that the compiler uses VNNI nowhere else.
template <DType Codes>
struct VnniDots : PlainDots<Codes> {
  static HWY_INLINE Ints added(Ints sums, Words weights, Words values) {
#if HWY_TARGET == HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(values));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(values));
#endif
    return sums;
  }
};

// NOLINTBEGIN(portability-simd-intrinsics)
#if HWY_TARGET == HWY_AVX3
HWY_INLINE Shorts pair_products(Words magnitudes, Words values) {
  return Shorts(_mm512_maddubs_epi16(__m512i(magnitudes), __m512i(values)));
}
HWY_INLINE Ints pair_sums(Shorts x) {
  return Ints(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1)));
}
HWY_INLINE Words magnitudes_of(Words x) { return Words(_mm512_abs_epi8(__m512i(x))); }
HWY_INLINE Words with_signs(Words x, Words signs) {
  return Words(
      _mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(__m512i(signs)), __m512i(), __m512i(x)));
}
#else
HWY_INLINE Shorts pair_products(Words magnitudes, Words values) {
  return Shorts(_mm256_maddubs_epi16(__m256i(magnitudes), __m256i(values)));
}
HWY_INLINE Ints pair_sums(Shorts x) {
  return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
}
HWY_INLINE Words magnitudes_of(Words x) { return Words(_mm256_abs_epi8(__m256i(x))); }
HWY_INLINE Words with_signs(Words x, Words signs) {
  return Words(_mm256_sign_epi8(__m256i(x), __m256i(signs)));
}
#endif
// NOLINTEND(portability-simd-intrinsics)

/// Hides a running sum from the compiler, which would otherwise reorder the additions and spill.
HWY_INLINE Ints kept_in_register(Ints sums) {
  asm("" : "+v"(sums));
  return sums;
}

/// Without VNNI, two products add up in 16 bits. A q8 code gives its sign to the value, so they
/// fit.
template <DType Codes>
struct PairDots {
  struct Weights {
    Words magnitudes, signs;
  };
  static HWY_INLINE Weights prepared(Words codes) { return {magnitudes_of(codes), codes}; }
  static int32_t first_sum(int32_t /*sum_of_values*/) { return 0; }
  static HWY_INLINE Ints added(Ints sums, const Weights& weights, Words values) {
    return kept_in_register(
        sums + pair_sums(pair_products(weights.magnitudes, with_signs(values, weights.signs))));
  }
  static HWY_INLINE Ints finished(Ints sums) { return sums; }
};

/// A whole q4 block fits, at most 16 * 15 * 127. Each half of a lane cancels half of the offset.
template <>
struct PairDots<u8> : PlainDots<u8> {
  static int32_t first_sum(int32_t sum_of_values) {
    return static_cast<int32_t>(static_cast<uint16_t>(PlainDots::first_sum(sum_of_values) / 2) *
                                0x1'0001U);
  }
  static HWY_INLINE Ints added(Ints sums, Words weights, Words values) {
    return kept_in_register(Ints(HalfWords(sums) + HalfWords(pair_products(weights, values))));
  }
  static HWY_INLINE Ints finished(Ints sums) { return pair_sums(Shorts(sums)); }
};

#endif

}  // namespace tandem::cpu_backend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
