// Sums over a contiguous run of f32 values, taken in f64, and its extremes.
#pragma once

#include <cstdint>

namespace tandem::cpu_backend {

struct PowerSums {
  double first = 0;
  double second = 0;
};

double run_sum(const float* values, int64_t count);

/// Of `value - centre`, and of its square.
PowerSums run_power_sums(const float* values, int64_t count, double centre);

/// A sum for each of `count` columns. With centres, they are those of `run_power_sums`.
struct ColumnSums {
  int64_t count;
  double* first;
  double* second = nullptr;
  const double* centres = nullptr;
};

/// Adds `rows` runs that lie `pitch` apart, one after the other.
void add_runs(const float* values, int64_t rows, int64_t pitch, const ColumnSums& sums);

/// A shorter run costs less in a plain loop than through these calls.
inline constexpr int64_t long_run = 32;

/// The largest or the least of a run that is at least `long_run`. NaN wins.
float run_extreme(const float* values, int64_t count, bool largest);

}  // namespace tandem::cpu_backend
