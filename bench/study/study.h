// td::study: what `bench run` and `bench profile` do, for your own function. Link tandem::study.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tandem/bench/study/measure.h"
#include "tandem/bench/study/profile.h"
#include "tandem/graph/trace.h"

namespace tandem {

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

namespace detail {
Study study_flat(const StudyOptions& options,
                 const std::function<TensorList(const TensorList&)>& step,
                 const TensorList& inputs);
}  // namespace detail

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
  return detail::study_flat(options, step, given.tensors);
}

template <class Function, class... Inputs>
Study study(std::string_view name, Function function, const Inputs&... inputs) {
  return study(StudyOptions{std::string(name)}, std::move(function), inputs...);
}

}  // namespace tandem
