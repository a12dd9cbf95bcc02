#include <fmt/format.h>

#include "tandem/bench/study/internal/harness.h"
#include "tandem/bench/study/internal/limits.h"
#include "tandem/bench/study/internal/runnable.h"
#include "tandem/runtime/internal/importers.h"

namespace tandem::bench {
namespace {

// A core's own caches hold about this much.
constexpr int64_t cached_bytes = 1 << 20;

struct Stage {
  const char* name;
  std::array<bool TraceOptions::*, 5> options;  // Unused ones are null.
};

constexpr auto stages = std::to_array<Stage>({
    {"simplification",
     {&TraceOptions::remove_dead_code, &TraceOptions::merge_common_subexpressions,
      &TraceOptions::compute_only_slices}},
    {"folding",
     {&TraceOptions::pool_before_pointwise, &TraceOptions::fold_batch_norm,
      &TraceOptions::fold_constants}},
    {"fusion",
     {&TraceOptions::batch_maps, &TraceOptions::fuse_attention, &TraceOptions::fuse_epilogues,
      &TraceOptions::fuse_statistics, &TraceOptions::fuse_elementwise}},
    {"planning", {&TraceOptions::reuse_in_place, &TraceOptions::plan_memory}},
    // Interpreted nests can be slower than the kernels that they replace, which would flatter it.
    {"codegen", {&TraceOptions::fuse_loops, &TraceOptions::generate_code}},
});

// Gives eager's measurement.
Measurement measure_savings(const Subject& subject, const MeasureOptions& options,
                            Profile& result) {
  std::vector<Variant> ladder{{Mode::eager}, {Mode::replay}};
  TraceOptions enabled = TraceOptions().without_passes();
  for (const Stage& stage : stages) {
    for (const auto option : stage.options) {
      if (option != nullptr) enabled.*option = true;
    }
    ladder.push_back({Mode::graph, enabled});
  }
  const std::vector<Measurement> times =
      measure(subject, ladder, options, FirstCalls::on_cached_memory);
  result.eager_s = times.front().median_s;
  result.graph_s = times.back().median_s;
  for (size_t i = 1; i < times.size(); ++i) {
    result.savings.emplace_back(i == 1 ? "dispatch" : stages[i - 2].name,
                                times[i - 1].median_s - times[i].median_s);
  }
  return times.front();
}

// For a quarter of a second, and enough for a median to drop an outlier.
Iterations record(const Subject& subject, Mode mode, double iteration_s) {
  const SavedState state(subject);
  const Step step = runnable(subject, {mode}).call;
  for (int i = 0; i < 2; ++i) step(subject.inputs);
  const double fewest = iteration_s < 1 ? 5 : 3;
  Iterations iterations(static_cast<size_t>(std::clamp(0.25 / iteration_s, fewest, 200.0)));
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

std::string op_name(const ProfileEvent& event, size_t /*index*/) { return event.op; }

std::string module_name(const ProfileEvent& event, size_t /*index*/) {
  return event.scope.empty() ? "(top level)" : event.scope;
}

std::string kernel_name(const ProfileEvent& event, size_t index) {
  return fmt::format("{} {}{}{}", index, event.op, event.scope.empty() ? "" : " ", event.scope);
}

// The Variables, inputs and constants that an iteration reads, and the most that it holds besides.
int64_t working_set_bytes(const Subject& subject, const Measurement& eager) {
  const Graph graph = graph_of(subject.step, subject.inputs);
  std::vector<ValueId> held = graph.arguments;
  for (const Graph::Capture& capture : graph.variables) held.push_back(capture.initial);
  for (const Graph::Constant& constant : graph.constants) held.push_back(constant.value);
  int64_t bytes = eager.peak_bytes;
  for (const Spec& spec : graph.specs_of(held))
    bytes += spec.numel() * static_cast<int64_t>(size_of(spec.dtype()));
  return bytes;
}

// Replay also drops what an importer does between its ops. The profiler sees the time inside the
// dispatcher, and the rest of that saving is the importer's.
void split_off_importer(Profile& result, const std::vector<ProfileRow>& eager_ops) {
  double importer_s = result.savings.front().second;
  for (const ProfileRow& row : eager_ops) importer_s -= row.overhead_s;
  importer_s = std::max(importer_s, 0.0);
  result.savings.front().second -= importer_s;
  result.savings.emplace(result.savings.begin(), "importer", importer_s);
}

}  // namespace

Profile profile(const Subject& subject, const MeasureOptions& options) {
  Profile result;
  const int64_t imported_calls = detail::imported_calls();
  const Measurement timed = measure_savings(subject, options, result);
  const auto eager = record(subject, Mode::eager, result.eager_s);
  const auto graph = record(subject, Mode::graph, result.graph_s);
  const auto tables = std::make_shared<ProfileTables>();
  if (default_device().is_cpu()) tables->limits = measure_limits(graph.back());
  tables->eager_ops = rows_by(op_name, eager, tables->limits);
  tables->eager_modules = rows_by(module_name, eager, tables->limits);
  tables->eager_module_groups = grouped(tables->eager_modules);
  tables->graph_ops = rows_by(op_name, graph, tables->limits);
  tables->graph_kernels = rows_by(kernel_name, graph, tables->limits);
  tables->eager_events = eager.back();
  tables->graph_events = graph.back();
  tables->stays_in_cache =
      default_device().is_cpu() && working_set_bytes(subject, timed) <= cached_bytes;
  result.tables = tables;
  if (detail::imported_calls() != imported_calls) split_off_importer(result, tables->eager_ops);
  result.verdict = verdict_of(result, eager, tables->stays_in_cache);
  return result;
}

}  // namespace tandem::bench
