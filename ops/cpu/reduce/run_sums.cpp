#include "tandem/ops/cpu/reduce/run_sums.h"

#include <algorithm>
#include <cmath>

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/reduce/run_sums.cpp"
#include "tandem/ops/cpu/vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

using Doubles = hn::ScalableTag<double>;
using Wide = hn::Vec<Doubles>;

template <bool Powers>
HWY_INLINE void add_vector(const float* values, Wide centre, Wide& first, Wide& second) {
  Wide x = hn::PromoteTo(Doubles{}, hn::LoadU(hn::Rebind<float, Doubles>{}, values));
  if constexpr (Powers) {
    x = hn::Sub(x, centre);
    second = hn::MulAdd(x, x, second);
  }
  first = hn::Add(first, x);
}

HWY_INLINE double total_of(Wide a, Wide b, Wide c, Wide d) {
  return hn::GetLane(hn::SumOfLanes(Doubles{}, hn::Add(hn::Add(a, b), hn::Add(c, d))));
}

// Four sums at a time, so that no addition waits for the one before.
template <bool Powers>
HWY_INLINE PowerSums sums_of(const float* values, int64_t count, double centre) {
  constexpr int64_t step = hn::MaxLanes(Doubles{});
  const Wide centres = hn::Set(Doubles{}, centre);
  const Wide zero = hn::Zero(Doubles{});
  // NOLINTBEGIN(modernize-avoid-c-arrays): a template would drop the vectors' alignment
  Wide first[] = {zero, zero, zero, zero};
  Wide second[] = {zero, zero, zero, zero};
  // NOLINTEND(modernize-avoid-c-arrays)
  int64_t i = 0;
  for (; i + (4 * step) <= count; i += 4 * step) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j)
      add_vector<Powers>(values + i + (j * step), centres, first[j], second[j]);
  }
  for (; i + step <= count; i += step) add_vector<Powers>(values + i, centres, first[0], second[0]);
  PowerSums sums{total_of(first[0], first[1], first[2], first[3]),
                 total_of(second[0], second[1], second[2], second[3])};
  for (; i < count; ++i) {
    const double x = values[i] - centre;
    sums.first += x;
    sums.second += x * x;
  }
  return sums;
}

double plain_sum(const float* values, int64_t count) {
  return sums_of<false>(values, count, 0).first;
}

PowerSums power_sums(const float* values, int64_t count, double centre) {
  return sums_of<true>(values, count, centre);
}

template <int Rows, bool Powers, class D>
HWY_INLINE void add_down(D d, const float* values, int64_t pitch, const ColumnSums& sums,
                         int64_t column) {
  auto first = hn::LoadU(d, sums.first + column);
  auto second = Powers ? hn::LoadU(d, sums.second + column) : first;
  const auto centre = Powers ? hn::LoadU(d, sums.centres + column) : first;
#pragma GCC unroll 4
  for (int row = 0; row < Rows; ++row) {
    auto x = hn::PromoteTo(d, hn::LoadU(hn::Rebind<float, D>{}, values + (row * pitch) + column));
    if constexpr (Powers) {
      x = hn::Sub(x, centre);
      second = hn::Add(second, hn::Mul(x, x));
    }
    first = hn::Add(first, x);
  }
  hn::StoreU(first, d, sums.first + column);
  if constexpr (Powers) hn::StoreU(second, d, sums.second + column);
}

// Several rows share each load and store of a sum.
template <int Rows, bool Powers>
void add_rows(const float* values, int64_t rows, int64_t pitch, const ColumnSums sums) {
  constexpr int64_t step = hn::MaxLanes(Doubles{});
  for (; rows >= Rows; rows -= Rows, values += Rows * pitch) {
    int64_t i = 0;
    for (; i + step <= sums.count; i += step)
      add_down<Rows, Powers>(Doubles{}, values, pitch, sums, i);
    for (; i < sums.count; ++i)
      add_down<Rows, Powers>(hn::CappedTag<double, 1>{}, values, pitch, sums, i);
  }
  if constexpr (Rows > 1) add_rows<1, Powers>(values, rows, pitch, sums);
}

void add_to_columns(const float* values, int64_t rows, int64_t pitch, const ColumnSums& sums) {
  (sums.centres != nullptr ? add_rows<4, true> : add_rows<4, false>)(values, rows, pitch, sums);
}

// The last pair of vectors may overlap the one before it.
template <bool Largest>
HWY_INLINE float extreme_of(const float* values, int64_t count) {
  static_assert(2 * lanes <= long_run);
  Vector best = hn::Set(Tag{}, values[0]);
  auto has_nan = hn::IsNaN(best);
  for (int64_t i = 0; i < count; i += 2 * lanes) {
    const float* pair = values + std::min(i, count - (2 * lanes));
    const Vector a = hn::LoadU(Tag{}, pair);
    const Vector b = hn::LoadU(Tag{}, pair + lanes);
    has_nan = hn::Or(has_nan, hn::Or(hn::IsNaN(a), hn::IsNaN(b)));
    best = Largest ? hn::Max(best, hn::Max(a, b)) : hn::Min(best, hn::Min(a, b));
  }
  if (!hn::AllFalse(Tag{}, has_nan))
    return *std::find_if(values, values + count, [](float x) { return std::isnan(x); });
  return hn::GetLane(Largest ? hn::MaxOfLanes(Tag{}, best) : hn::MinOfLanes(Tag{}, best));
}

float extreme(const float* values, int64_t count, bool largest) {
  return largest ? extreme_of<true>(values, count) : extreme_of<false>(values, count);
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
double run_sum(const float* values, int64_t count) {
  return TANDEM_WIDEST(plain_sum)(values, count);
}

void add_runs(const float* values, int64_t rows, int64_t pitch, const ColumnSums& sums) {
  TANDEM_WIDEST(add_to_columns)(values, rows, pitch, sums);
}

PowerSums run_power_sums(const float* values, int64_t count, double centre) {
  return TANDEM_WIDEST(power_sums)(values, count, centre);
}

float run_extreme(const float* values, int64_t count, bool largest) {
  return TANDEM_WIDEST(extreme)(values, count, largest);
}
#endif

}  // namespace tandem::cpu_backend
