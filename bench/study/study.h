// td::study: what `bench run` and `bench profile` do, for your own function. Link tandem::study.
// docs/bench.md describes the method and every figure.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tandem/bench/study/subject.h"

namespace tandem {
namespace bench {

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

struct ProfileTables;

/// Where a step's time goes, and what each stage of compiling it saves.
struct Profile {
  double eager_s = 0;
  double graph_s = 0;
  /// Seconds saved by each stage as it is switched on after the ones before: "dispatch",
  /// "simplification", "folding", "fusion", "planning" and "codegen". One that is within the noise
  /// may be negative. A step that calls an ONNX model also has "importer", ahead of those.
  std::vector<std::pair<std::string, double>> savings;
  /// What most of eager's time goes on: "dispatch", "memory", "arithmetic" or "importer".
  std::string verdict;

  std::shared_ptr<const ProfileTables> tables;  ///< For `text` and `json` to print.

  /// The events in Chrome's trace format, which Perfetto opens.
  std::string trace_json() const;
};

}  // namespace bench

struct StudyOptions {
  std::string name;
  std::vector<Mode> modes{all_modes.begin(), all_modes.end()};
  bool profile = true;
  bench::MeasureOptions measure = {};
  TraceOptions trace = {};

  // These only label the results.
  std::string task = "infer";
  int64_t batch = 1;
  /// By default, the elements of every Variable used.
  std::optional<int64_t> parameters = std::nullopt;
  std::map<std::string, std::variant<std::string, int64_t, double, bool>> settings = {};
};

struct Study {
  StudyOptions options;
  DType dtype;
  int threads;
  double dispatch_delay_s;
  std::vector<bench::Measurement> runs;  ///< One for each mode.
  std::optional<bench::Profile> profile;

  /// The tables that `bench` prints.
  std::string text() const;
  /// What `bench --json` prints: a row for each mode, then one for the profile.
  std::string json() const;
};

namespace bench {
Study run_study(const StudyOptions& options, const Subject& subject);
}  // namespace bench

/// Times `function(inputs...)` in each mode, and explains the gap between eager and graph. The
/// function must be traceable. Variables that it writes get their values back.
template <class Function, class... Inputs>
  requires std::is_invocable_v<Function&, Inputs&...>
Study study(const StudyOptions& options, Function function, const Inputs&... inputs) {
  const detail::Flat given = detail::flatten_all(inputs...);
  // These two take a pointer to the function, or to its traced form.
  const auto flat = [&](const auto& callable) -> bench::Step {
    return [&given, callable](const TensorList& tensors) {
      return detail::flat_function<Inputs...>(*callable)({given.items, tensors, given.variables})
          .tensors;
    };
  };
  const auto repeated = [&](const auto& callable) -> bench::Repeat {
    return [callable, own = std::tuple<Inputs...>(inputs...)](int64_t times) mutable {
      while (times-- > 0) static_cast<void>(std::apply(*callable, own));
    };
  };
  const auto traced = [&](const bench::Variant& variant) {
    using Own = Traced<std::reference_wrapper<Function>>;
    const auto own = std::make_shared<Own>(std::ref(function), variant.mode, variant.options);
    return bench::TracedStep{flat(own), [own] { return own->stats().plan; }, repeated(own)};
  };
  return bench::run_study(options, {flat(&function), given.tensors, traced, repeated(&function)});
}

template <class Function, class... Inputs>
Study study(std::string_view name, Function function, const Inputs&... inputs) {
  return study({.name = std::string(name)}, std::move(function), inputs...);
}

}  // namespace tandem
