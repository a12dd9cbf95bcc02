#include <fmt/format.h>

#include <map>

#include "tandem/bench/study/internal/harness.h"
#include "tandem/bench/study/internal/limits.h"
#include "tandem/bench/study/internal/runnable.h"

namespace tandem::bench {
namespace {

// About where a core's arithmetic keeps pace with its memory, in operations per byte.
constexpr int64_t balanced_intensity = 4;

// A kernel this small takes about as long to call as to run.
constexpr int64_t call_bound_bytes = 4096;

struct Stage {
  const char* name;
  std::array<bool TraceOptions::*, 3> options;  // Unused ones are null.
};

constexpr auto stages = std::to_array<Stage>({
    {"simplification",
     {&TraceOptions::remove_dead_code, &TraceOptions::merge_common_subexpressions}},
    {"folding",
     {&TraceOptions::pool_before_pointwise, &TraceOptions::fold_batch_norm,
      &TraceOptions::fold_constants}},
    {"fusion",
     {&TraceOptions::batch_maps, &TraceOptions::fuse_epilogues, &TraceOptions::fuse_elementwise}},
    {"planning", {&TraceOptions::reuse_in_place, &TraceOptions::plan_memory}},
    // Interpreted nests can be slower than the kernels that they replace, which would flatter it.
    {"codegen", {&TraceOptions::fuse_loops, &TraceOptions::generate_code}},
});

void measure_savings(const Subject& subject, const MeasureOptions& options, Profile& result) {
  std::vector<Variant> ladder{{Mode::eager}, {Mode::replay}};
  TraceOptions enabled = TraceOptions().without_passes();
  for (const Stage& stage : stages) {
    for (const auto option : stage.options) {
      if (option != nullptr) enabled.*option = true;
    }
    ladder.push_back({Mode::graph, enabled});
  }
  const std::vector<Measurement> times = measure(subject, ladder, options);
  result.eager_s = times.front().median_s;
  result.graph_s = times.back().median_s;
  for (size_t i = 1; i < times.size(); ++i) {
    result.savings.emplace_back(i == 1 ? "dispatch" : stages[i - 2].name,
                                times[i - 1].median_s - times[i].median_s);
  }
}

// Each iteration's events, for a quarter of a second.
std::vector<std::vector<ProfileEvent>> record(const Subject& subject, Mode mode,
                                              double iteration_s) {
  const SavedState state(subject);
  const Step step = runnable(subject, {mode}).call;
  for (int i = 0; i < 2; ++i) step(subject.inputs);
  std::vector<std::vector<ProfileEvent>> iterations(
      static_cast<size_t>(std::clamp(0.25 / iteration_s, 1.0, 200.0)));
  for (auto& events : iterations) {
    const Profiler profiler;
    step(subject.inputs);
    events = profiler.events();
  }
  return iterations;
}

// The blocks grow until one is as large as all that an iteration touches, or fits no cache.
MachineLimits measure_limits(const std::vector<ProfileEvent>& iteration) {
  int64_t touched = 0;
  for (const ProfileEvent& event : iteration) touched += event.work.bytes;
  MachineLimits limits{measure_peak_flops(), {}};
  for (int64_t bytes = 32 << 10;; bytes *= 4) {
    limits.bytes_per_s[bytes] = measure_bandwidth(bytes);
    if (bytes >= std::min<int64_t>(touched, 512 << 20)) return limits;
  }
}

// A kernel's bytes count at the rate of the largest block that is no bigger, which is the best
// case.
ProfileRow row_of(const ProfileEvent& event, const MachineLimits& limits) {
  ProfileRow row{.calls = 1,
                 .kernel_s = event.kernel_s,
                 .overhead_s = std::max(event.total_s - event.kernel_s - event.launch_s, 0.0),
                 .bytes = static_cast<double>(event.work.bytes),
                 .flops = static_cast<double>(event.work.flops),
                 .launch_s = event.launch_s};
  if (limits.bytes_per_s.empty()) return row;
  const int64_t size = std::max(event.work.bytes, limits.bytes_per_s.begin()->first);
  row.memory_limit_s = row.bytes / std::prev(limits.bytes_per_s.upper_bound(size))->second;
  row.arithmetic_limit_s = row.flops / limits.flops_per_s;
  row.limit_s = std::max(row.memory_limit_s, row.arithmetic_limit_s);
  return row;
}

// From an event and its place in the iteration.
using RowName = std::string (*)(const ProfileEvent&, size_t index);

std::string op_name(const ProfileEvent& event, size_t /*index*/) { return event.op; }

std::string module_name(const ProfileEvent& event, size_t /*index*/) {
  return event.scope.empty() ? "(top level)" : event.scope;
}

std::string kernel_name(const ProfileEvent& event, size_t index) {
  return fmt::format("{} {}{}{}", index, event.op, event.scope.empty() ? "" : " ", event.scope);
}

std::vector<ProfileRow> rows_by(RowName name_of,
                                const std::vector<std::vector<ProfileEvent>>& iterations,
                                const MachineLimits& limits) {
  std::map<std::string, ProfileRow> totals;
  for (const auto& events : iterations) {
    for (size_t i = 0; i < events.size(); ++i)
      add_row(totals[name_of(events[i], i)], row_of(events[i], limits));
  }
  std::vector<ProfileRow> rows;
  for (const auto& [name, total] : totals)
    add_row(rows.emplace_back(ProfileRow{name}), total, static_cast<double>(iterations.size()));
  std::ranges::stable_sort(rows, {}, [](const ProfileRow& row) {
    return -(row.kernel_s + row.launch_s + row.overhead_s);
  });
  return rows;
}

// Dispatch is the time outside kernels, which is at least what replay saves, and that of the
// smallest kernels. Kernels share the rest of eager's time as they do under the profiler.
std::string verdict_of(const Profile& result,
                       const std::vector<std::vector<ProfileEvent>>& iterations) {
  std::map<std::string, double> seconds{{"dispatch", 0}};
  double kernels = 0;
  for (const auto& events : iterations) {
    for (const ProfileEvent& event : events) {
      const auto [bytes, flops] = event.work;
      const char* cause = flops >= balanced_intensity * bytes ? "arithmetic" : "memory";
      seconds[bytes < call_bound_bytes ? "dispatch" : cause] += event.kernel_s;
      kernels += event.kernel_s;
    }
  }
  const double outside =
      std::max(result.savings[0].second / result.eager_s,
               1 - (kernels / static_cast<double>(iterations.size()) / result.eager_s));
  if (outside >= 0.5) return "dispatch";
  seconds["dispatch"] += kernels * outside / (1 - outside);
  return std::ranges::max_element(seconds, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

}  // namespace

void add_row(ProfileRow& row, const ProfileRow& other, double divisor) {
  for (const auto figure :
       {&ProfileRow::calls, &ProfileRow::kernel_s, &ProfileRow::overhead_s, &ProfileRow::bytes,
        &ProfileRow::flops, &ProfileRow::launch_s, &ProfileRow::arithmetic_limit_s,
        &ProfileRow::memory_limit_s, &ProfileRow::limit_s})
    row.*figure += other.*figure / divisor;
}

Profile profile(const Subject& subject, const MeasureOptions& options) {
  Profile result;
  measure_savings(subject, options, result);
  const auto eager = record(subject, Mode::eager, result.eager_s);
  const auto graph = record(subject, Mode::graph, result.graph_s);
  const auto tables = std::make_shared<ProfileTables>();
  if (default_device().is_cpu()) tables->limits = measure_limits(graph.back());
  tables->eager_ops = rows_by(op_name, eager, tables->limits);
  tables->eager_modules = rows_by(module_name, eager, tables->limits);
  tables->graph_ops = rows_by(op_name, graph, tables->limits);
  tables->graph_kernels = rows_by(kernel_name, graph, tables->limits);
  tables->eager_events = eager.back();
  tables->graph_events = graph.back();
  result.tables = tables;
  result.verdict = verdict_of(result, eager);
  return result;
}

}  // namespace tandem::bench
