// Micro-benchmarks, through Google Benchmark.
#pragma once

#include <functional>
#include <optional>
#include <vector>

namespace tandem::bench {

/// A few runs of one piece of work. `setup` and `cleanup`, if set, are not timed.
struct MicroCase {
  std::function<void(int64_t count)> repeat;
  std::function<void(int64_t count)> setup = nullptr;
  std::function<void()> cleanup = nullptr;
};

struct MicroTime {
  double median_s;
  double stddev_s;
  /// Of the calling thread, outside the operating system. Absent where the CPU offers no counter.
  std::optional<double> instructions;
};

/// The cost of one run of each case. Their repetitions are interleaved.
std::vector<MicroTime> time_cases(const std::vector<MicroCase>& cases, int repetitions,
                                  double seconds_each);

}  // namespace tandem::bench
