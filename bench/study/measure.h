// What the timing harness is asked, and what it finds. docs/bench.md describes the method and every
// figure.
#pragma once

#include <optional>
#include <vector>

#include "tandem/graph/options.h"
#include "tandem/graph/trace_stats.h"
#include "tandem/runtime/tensor.h"

namespace tandem::bench {

struct MeasureOptions {
  std::optional<int> warmup = std::nullopt;        ///< Iterations. By default, until times settle.
  std::optional<int> samples = std::nullopt;       ///< By default, as many as fit in `seconds`.
  double seconds = 2;                              ///< For each variant.
  std::optional<double> tolerance = std::nullopt;  ///< Of max_rel_error; by default, the dtype's.
  bool feeds_from_host = false;  ///< Whether each iteration copies its inputs to their device.
};

struct Measurement {
  Mode mode;
  TensorList outputs;  ///< Of the first call.
  double first_call_s = 0;
  std::vector<double> warmup_s;
  std::vector<double> samples_s;  ///< Per iteration. Sample i of every variant is from round i.
  double median_s = 0;
  double cpu_utilization = 0;
  int64_t ops = 0;
  int64_t kernels = 0;
  int64_t peak_bytes = 0;
  std::optional<double> max_rel_error;
  std::optional<PlanStats> plan;
};

}  // namespace tandem::bench
