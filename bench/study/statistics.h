#pragma once

#include <span>

namespace tandem::study {

struct Summary {
  double median, mean, stddev, p99;
};

/// `samples` is not empty.
Summary summarise(std::span<const double> samples);

/// How many times faster one thing ran than another.
struct Speedup {
  double ratio;
  /// A 95% interval. With under six pairs none exists, and it runs from 0 to infinity.
  double low, high;

  /// Whether the difference stands out from the noise.
  bool is_significant() const;
};

/// From samples that were taken in pairs, so that drift in the machine's speed cancels.
Speedup compare(std::span<const double> baseline, std::span<const double> other);

/// Whether the latest warm-up times have stopped falling.
bool has_settled(std::span<const double> times);

}  // namespace tandem::study
