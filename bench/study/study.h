// td::study: what `bench run` and `bench profile` do, for your own function. Link tandem::study.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tandem/bench/study/measure.h"
#include "tandem/bench/study/profile.h"
#include "tandem/graph/trace.h"

namespace tandem {

struct StudyOptions {
  std::string name;
  std::vector<Mode> modes{all_modes.begin(), all_modes.end()};
  bool profiles = true;
  bench::MeasureOptions measure = {};
  TraceOptions trace = {};

  // These only label the results.
  std::string task = "infer";
  int64_t batch = 1;
  std::optional<int64_t> parameters =
      std::nullopt;  ///< By default, the elements of every Variable used.
  std::map<std::string, std::string> settings = {};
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

Study study(const StudyOptions& options, const bench::Subject& subject);

/// Times `function(inputs...)` in each mode, and explains the gap between eager and graph. The
/// function must be traceable. Variables that it writes get their values back.
template <class Function, class... Inputs>
  requires std::is_invocable_v<Function&, Inputs&...>
Study study(const StudyOptions& options, Function function, const Inputs&... inputs) {
  const detail::Flat given = detail::flatten_all(inputs...);
  const auto step = [&](const TensorList& tensors) {
    return detail::flat_function<Inputs...>(function)({given.items, tensors, given.variables})
        .tensors;
  };
  return study(options, bench::Subject{step, given.tensors});
}

template <class Function, class... Inputs>
Study study(std::string_view name, Function function, const Inputs&... inputs) {
  return study(StudyOptions{std::string(name)}, std::move(function), inputs...);
}

}  // namespace tandem
