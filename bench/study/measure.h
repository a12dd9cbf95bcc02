// The timing harness. docs/bench.md describes the method and every figure.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tandem/graph/options.h"
#include "tandem/graph/trace_stats.h"
#include "tandem/runtime/variable.h"

namespace tandem::study {

/// One independent copy of the work to time.
struct Instance {
  std::function<TensorList(const TensorList& inputs)> step;
  std::vector<Variable> state = {};  ///< What a step changes.
};

struct MeasureOptions {
  std::vector<Mode> modes{Mode::eager, Mode::graph};
  std::optional<int> warmup = std::nullopt;   ///< Iterations. By default, until times settle.
  std::optional<int> samples = std::nullopt;  ///< By default, as many as fit in `seconds`.
  double seconds = 2;                         ///< For each mode.
  double tolerance = 1e-4;                    ///< Of max_rel_error.
  TraceOptions trace = {};
};

struct Measurement {
  Mode mode;
  TensorList outputs;  ///< Of the first call.
  double first_call_s = 0;
  std::vector<double> warmup_s;
  std::vector<double> samples_s;  ///< Per iteration. Sample i of every mode is from round i.
  double cpu_utilization = 0;
  int64_t ops = 0;
  int64_t kernels = 0;
  int64_t peak_bytes = 0;
  std::optional<double> max_rel_error;
  std::optional<PlanStats> plan;
};

/// Times each mode on its own instance, interleaved. `instantiate` gives equal state every time.
/// Throws if an output is not finite, or if a mode is further from eager than the tolerance.
std::vector<Measurement> measure(const std::function<Instance()>& instantiate,
                                 const TensorList& inputs, const MeasureOptions& options);

/// The largest difference, over the largest magnitude in `expected`. NaN if either has one.
double max_rel_error(std::span<const Tensor> actual, std::span<const Tensor> expected);

}  // namespace tandem::study
