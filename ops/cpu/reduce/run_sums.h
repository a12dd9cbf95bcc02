// Sums over a contiguous run of f32 values, taken in f64.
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

}  // namespace tandem::cpu_backend
