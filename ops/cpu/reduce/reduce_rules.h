// What each reduction computes, for elements of type T. A rule has a Total, which `start` makes
// from an output's first element, which it reads only if it `starts_from_first`. `add` and
// `add_run` take in elements, `merge` takes in another total, and `store` writes finished ones.
// Some have `add_columns`, which takes in rows of f32 with an element for each of a chunk of
// totals.
#pragma once

#include <cmath>
#include <functional>
#include <limits>

#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/cpu/reduce/run_sums.h"

namespace tandem::cpu_backend {

/// The most totals that are worked on together.
inline constexpr int64_t chunk_length = 256;

/// The type that a stored T is computed in.
template <class T>
using Wide = std::conditional_t<std::is_class_v<T>, float, T>;

/// The type of a mean or a variance of T.
template <class T>
using Statistic = std::conditional_t<std::is_integral_v<T>, float, T>;

template <class Out, class Total, class Finish>
void store_each(void* output, int64_t at, std::span<const Total> totals, const Finish& finish) {
  Out* out = static_cast<Out*>(output) + at;
  for (const Total& total : totals) *out++ = Out(static_cast<Wide<Out>>(finish(total)));
}

/// Takes in a contiguous run as independent lanes, so that it vectorises.
template <class Rule, class Total, class Value>
void add_by_lanes(Total& total, const Value* values, int64_t count) {
  constexpr int64_t lanes = 16;
  std::array<Total, lanes> totals;
  totals.fill(Rule::start({}));
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
#pragma GCC unroll 1
    for (int64_t j = 0; j < lanes; ++j) Rule::add(totals[j], values[i + j]);
  }
  for (const Total lane : totals) Rule::merge(total, lane);
  for (; i < count; ++i) Rule::add(total, values[i]);
}

/// A sum, or a mean of `count` elements.
template <class T, class Accumulator>
struct Sum {
  using Total = Accumulator;
  static constexpr bool starts_from_first = false;

  static Total start(Wide<T> /*first*/) { return 0; }
  static void add(Total& total, Wide<T> value) { total += value; }
  static void merge(Total& total, Total other) { total += other; }

  static void add_run(Total& total, const Wide<T>* values, int64_t length) {
    if constexpr (std::is_same_v<Wide<T>, float>) {
      total += run_sum(values, length);
    } else {
      add_by_lanes<Sum>(total, values, length);
    }
  }

  static void add_columns(std::span<double> totals, const float* values, int64_t rows,
                          int64_t pitch) {
    add_runs(values, rows, pitch, {std::ssize(totals), totals.data()});
  }

  void store(void* output, int64_t at, std::span<const Total> totals) const {
    if (is_mean) {
      store_each<Statistic<T>>(output, at, totals,
                               [&](Total total) { return static_cast<double>(total) / count; });
    } else {
      store_each<std::conditional_t<std::is_integral_v<T>, int64_t, T>>(output, at, totals,
                                                                        std::identity());
    }
  }

  bool is_mean;
  double count;
};

/// The sums of the distances from a centre, and of their squares. For a variance the centre is the
/// first element, so a large mean cancels before anything is rounded.
template <class T>
struct Squares {
  enum class Result : uint8_t { sum_squares, variance, inverse_deviation };

  struct Total {
    Wide<T> centre;
    double first, second;
  };
  static constexpr bool starts_from_first = true;

  Total start(Wide<T> first) const {
    return {result == Result::sum_squares ? Wide<T>{} : first, 0, 0};
  }

  static void add(Total& total, Wide<T> value) {
    double distance = 0;
    if constexpr (std::is_same_v<T, int64_t>) {
      const auto [low, high] = std::minmax(value, total.centre);
      distance = static_cast<double>(static_cast<uint64_t>(high) - static_cast<uint64_t>(low));
      if (value < total.centre) distance = -distance;
    } else {
      distance = static_cast<double>(value) - total.centre;
    }
    total.first += distance;
    total.second += distance * distance;
  }

  static void merge(Total& total, const Total& other) {
    total.first += other.first;
    total.second += other.second;
  }

  static void add_run(Total& total, const Wide<T>* values, int64_t length) {
    if constexpr (std::is_same_v<Wide<T>, float>) {
      const PowerSums sums = run_power_sums(values, length, total.centre);
      merge(total, {{}, sums.first, sums.second});
    } else {
      constexpr int64_t lanes = 4;
      std::array<Total, lanes> totals;
      totals.fill({total.centre, 0, 0});
      int64_t i = 0;
      for (; i + lanes <= length; i += lanes) {
        for (int64_t j = 0; j < lanes; ++j) add(totals[j], values[i + j]);
      }
      for (const Total& lane : totals) merge(total, lane);
      for (; i < length; ++i) add(total, values[i]);
    }
  }

  static void add_columns(std::span<Total> totals, const float* values, int64_t rows,
                          int64_t pitch) {
    std::array<double, chunk_length> centres, first, second;
    for (size_t i = 0; i < totals.size(); ++i)
      std::tie(centres[i], first[i], second[i]) =
          std::tuple(totals[i].centre, totals[i].first, totals[i].second);
    add_runs(values, rows, pitch,
             {std::ssize(totals), first.data(), second.data(), centres.data()});
    for (size_t i = 0; i < totals.size(); ++i) totals[i] = {totals[i].centre, first[i], second[i]};
  }

  void store(void* output, int64_t at, std::span<const Total> totals) const {
    if (result == Result::sum_squares) {
      store_each<double>(output, at, totals, [](const Total& total) { return total.second; });
      return;
    }
    store_each<Statistic<T>>(output, at, totals, [&](const Total& total) {
      const double shift = total.first / count;
      const double variance = std::max((total.second / count) - (shift * shift), 0.0);
      return result == Result::variance ? variance : 1 / std::sqrt(variance + eps);
    });
  }

  Result result;
  double count, eps;
};

template <class T, bool Largest>
struct Extreme {
  using Total = Wide<T>;
  static constexpr bool starts_from_first = false;

  static bool replaces(Total candidate, Total best) {
    if constexpr (std::is_floating_point_v<Total>) {
      return Largest ? beats(candidate, best) : beats(-candidate, -best);
    }
    return Largest ? candidate > best : candidate < best;
  }

  static Total start(Total /*first*/) {
    using Limits = std::numeric_limits<Total>;
    if constexpr (Limits::has_infinity) return Largest ? -Limits::infinity() : Limits::infinity();
    return Largest ? Limits::lowest() : Limits::max();
  }

  static void add(Total& best, Total value) { best = replaces(value, best) ? value : best; }
  static void merge(Total& best, Total other) { add(best, other); }

  static void add_run(Total& best, const Total* values, int64_t length) {
    if constexpr (std::is_same_v<Total, float>) {
      add(best, run_extreme(values, length, Largest));
    } else {
      add_by_lanes<Extreme>(best, values, length);
    }
  }

  static void store(void* output, int64_t at, std::span<const Total> totals) {
    store_each<T>(output, at, totals, std::identity());
  }
};

}  // namespace tandem::cpu_backend
