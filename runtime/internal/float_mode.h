// A thread's rounding direction and treatment of denormals. Whoever runs a kernel for another
// thread takes that thread's mode, and what was computed under one mode is not reused under
// another.
#pragma once

#include <cfenv>
#include <cstdint>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace tandem::detail {

using FloatMode = uint32_t;

#ifdef __SSE__
inline FloatMode float_mode() { return _mm_getcsr() & ~_MM_EXCEPT_MASK; }
inline void write_float_mode(FloatMode mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
inline FloatMode float_mode() {
  uint64_t control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  return static_cast<FloatMode>(control);
}
inline void write_float_mode(FloatMode mode) { asm volatile("msr fpcr, %0" ::"r"(uint64_t{mode})); }
#else
inline FloatMode float_mode() { return std::fegetround(); }
inline void write_float_mode(FloatMode mode) { std::fesetround(static_cast<int>(mode)); }
#endif

inline void set_float_mode(FloatMode mode) {
  if (mode != float_mode()) write_float_mode(mode);
}

}  // namespace tandem::detail
