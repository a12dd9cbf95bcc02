#include "tandem/bench/study/internal/statistics.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

namespace tandem::bench {
namespace {

// Where buffers happen to lie moves a time by about this much, and more samples do not average it.
constexpr double placement_noise = 0.02;

std::vector<double> sorted(std::span<const double> samples) {
  std::vector<double> values(samples.begin(), samples.end());
  std::ranges::sort(values);
  return values;
}

double median_of_sorted(const std::vector<double>& values) {
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// The most of `count` values that may lie below a 95% interval for their median, or -1 if there is
// no such interval. This is the sign test, so it assumes no distribution.
int outliers_allowed(int count) {
  double log_chance = -count * std::numbers::ln2;
  double tail = 0;
  for (int below = 0;; ++below) {
    tail += std::exp(log_chance);
    if (tail > 0.025) return below - 1;
    log_chance += std::log(static_cast<double>(count - below) / (below + 1));
  }
}

}  // namespace

Summary summarise(std::span<const double> samples) {
  const std::vector<double> values = sorted(samples);
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return {median_of_sorted(values), mean, std::sqrt(squares / std::max(count - 1, 1.0)),
          values[static_cast<size_t>(std::ceil(0.99 * count)) - 1]};
}

std::pair<double, double> median_interval(std::span<const double> samples) {
  const std::vector<double> values = sorted(samples);
  const int outliers = std::max(outliers_allowed(static_cast<int>(values.size())), 0);
  return {values[outliers], values[values.size() - 1 - outliers]};
}

bool Speedup::is_significant() const {
  return (low > 1 || high < 1) && std::abs(ratio - 1) > placement_noise;
}

Speedup compare(std::span<const double> baseline, std::span<const double> other) {
  std::vector<double> ratios(baseline.size());
  std::ranges::transform(baseline, other, ratios.begin(), std::divides());
  const double median = summarise(ratios).median;
  if (outliers_allowed(static_cast<int>(ratios.size())) < 0) return {median, 0, INFINITY};
  const auto [low, high] = median_interval(ratios);
  return {median, low, high};
}

std::optional<Speedup> speedup_over_eager(std::span<const Measurement> runs,
                                          const Measurement& run) {
  const auto eager = std::ranges::find(runs, Mode::eager, &Measurement::mode);
  if (eager == runs.end() || &*eager == &run) return std::nullopt;
  return compare(eager->samples_s, run.samples_s);
}

bool has_settled(std::span<const double> times) {
  const size_t window = std::max<size_t>(times.size() / 4, 2);
  if (times.size() < 2 * window) return false;
  const double before = median_of_sorted(sorted(times.last(2 * window).first(window)));
  return median_of_sorted(sorted(times.last(window))) > 0.97 * before;
}

}  // namespace tandem::bench
