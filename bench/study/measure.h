// The timing harness. docs/bench.md describes the method and every figure.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "tandem/graph/options.h"
#include "tandem/graph/trace_stats.h"
#include "tandem/runtime/tensor.h"

namespace tandem::bench {

using Step = std::function<TensorList(const TensorList& inputs)>;

/// One way to run a step.
struct Variant {
  Mode mode;
  TraceOptions options = {};
};

struct TracedStep {
  Step call;
  std::function<PlanStats()> plan;
};

/// The work to time.
struct Subject {
  Step step;
  TensorList inputs;
  /// For the traced modes, if something other than the whole step is to be traced.
  std::function<TracedStep(const Variant&)> trace_parts = nullptr;
};

struct MeasureOptions {
  std::optional<int> warmup = std::nullopt;        ///< Iterations. By default, until times settle.
  std::optional<int> samples = std::nullopt;       ///< By default, as many as fit in `seconds`.
  double seconds = 2;                              ///< For each variant.
  std::optional<double> tolerance = std::nullopt;  ///< Of max_rel_error; by default, the dtype's.
  bool feeds_from_host = false;  ///< Whether each iteration copies its inputs to their device.
};

/// An epilogue rounds once where eager rounds twice, so 16 bits get four units in the last place.
constexpr double tolerance_for(DType dtype) {
  return dtype == bf16 ? 0x1p-5 : dtype == f16 ? 0x1p-8 : 1e-4;
}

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

/// Times the variants, interleaved. Each one's first call starts from the same state, and the
/// Variables that the step writes get their values back at the end. Throws if an output is not
/// finite, or if a variant is further from eager than the tolerance.
std::vector<Measurement> measure(const Subject& subject, std::span<const Variant> variants,
                                 const MeasureOptions& options = {});

/// The largest difference, over the largest magnitude in `expected`. NaN if either has one.
double max_rel_error(std::span<const Tensor> actual, std::span<const Tensor> expected);

}  // namespace tandem::bench
