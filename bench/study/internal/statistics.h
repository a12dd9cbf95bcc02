#pragma once

#include <optional>
#include <span>
#include <utility>

#include "tandem/bench/study/study.h"

namespace tandem::bench {

struct Summary {
  double median, mean, stddev, p99;
};

/// `samples` is not empty.
Summary summarise(std::span<const double> samples);

/// A 95% interval for the median. Under six samples it is their whole range.
std::pair<double, double> median_interval(std::span<const double> samples);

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

/// Nothing for eager itself, or if `runs` has no eager one.
std::optional<Speedup> speedup_over_eager(std::span<const Measurement> runs,
                                          const Measurement& run);

/// Whether the latest warm-up times have stopped falling.
bool has_settled(std::span<const double> times);

}  // namespace tandem::bench
