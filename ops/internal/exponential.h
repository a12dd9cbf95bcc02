// What the formulas of the transcendental functions share. Each polynomial is a minimax fit on the
// range that its comment gives, and tests/ops/accuracy_test.cpp holds the results to their bounds.
#pragma once

#include <numbers>

#include "tandem/ops/internal/primitives.h"

namespace tandem::formulas {

template <class V>
using Limits = std::numeric_limits<typename V::Element>;

template <class V>
constexpr bool is_f32 = std::is_same_v<typename V::Element, float>;

/// The nearest whole number to `a * b`, which is below 2^22 in size. SSE2 has no `floor`.
template <class V>
TANDEM_INLINE V rounded_product(V a, double b) {
  const V shift = 1.5 / Limits<V>::epsilon();
  return fma(a, b, shift) - shift;
}

/// By Horner's rule, which takes the fewest steps and registers.
template <class V, size_t N>
TANDEM_INLINE V short_polynomial(V x, const float (&lowest_first)[N]) {
  V sum = lowest_first[N - 1];
#pragma GCC unroll 20
  for (size_t i = N - 1; i > 0; --i) sum = fma(sum, x, lowest_first[i - 1]);
  return sum;
}

/// The even and the odd terms after the first are summed apart, which halves the latency of more
/// than five.
template <class V, class T, size_t N>
TANDEM_INLINE V polynomial(V x, const T (&lowest_first)[N]) {
  if constexpr (N <= 5 && std::is_same_v<T, float>) return short_polynomial(x, lowest_first);
  const V squared = x * x;
  V ahead = lowest_first[N - 1];
  V behind = lowest_first[N - 2];
#pragma GCC unroll 20
  for (size_t i = N - 3; i > 0; --i)
    ahead = std::exchange(behind, fma(ahead, squared, lowest_first[i]));
  return fma(fma(ahead, x, behind), x, lowest_first[0]);
}

/// Narrowed at run time, a coefficient would follow the rounding mode.
template <class V, size_t N, size_t M>
TANDEM_INLINE V polynomial(V x, const float (&for_f32)[N], const double (&for_f64)[M]) {
  return is_f32<V> ? polynomial(x, for_f32) : polynomial(x, for_f64);
}

/// `x`, or the bound that it passes. NaN stays.
template <class V>
TANDEM_INLINE V between(V x, double low, double high) {
  return at_most(at_least(x, low), high);
}

/// e^x, as `2^power * (1 + excess)`.
template <class V>
struct Exponential {
  V power;
  V excess;
};

/// `n` is the nearest whole number to x / ln 2.
template <class V>
TANDEM_INLINE Exponential<V> split_exp(V x, V n) {
  // ln 2 comes in two parts. The first is short, so its product is exact even without an fma.
  const V coarse = fma(n, is_f32<V> ? -0x1.62ep-1 : -0x1.62e42ffp-1, x);
  const V r = fma(n, is_f32<V> ? -0x1.0bfbe8p-15 : 0x1.718432a1b0e26p-35, coarse);
  // (e^r - 1 - r) / r^2, for |r| <= ln 2 / 2.
  const V rest =
      polynomial(r, {0.49999997, 0.16666543, 0.0416672, 0.008366579, 0.0013882493},
                 {0.5000000000000006, 0.1666666666666659, 0.04166666666657596, 0.008333333333388876,
                  0.0013888888931852042, 0.0001984126972094691, 2.4801504909686013e-05,
                  2.7557405441993677e-06, 2.762618805734114e-07, 2.5054554424487182e-08});
  return {n, fma(r * r, rest, r)};
}

template <class V>
TANDEM_INLINE Exponential<V> split_exp(V x) {
  return split_exp(x, rounded_product(x, std::numbers::log2e));
}

template <class V>
TANDEM_INLINE V exponential(V x) {
  auto [n, excess] = split_exp(is_f32<V> ? between(x, -105, 89) : between(x, -746, 710));
  // Two factors, because 2^n alone may be too large or too small to be a normal number.
  const V half = rounded_product(n, 0.5);
  const V scale = power_of_two(half);
  return fma(excess, scale, scale) * power_of_two(n - half);
}

}  // namespace tandem::formulas
