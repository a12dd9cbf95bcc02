#include "tandem/bench/timing.h"

#include <fmt/format.h>

#include "tandem/bench/json_report.h"
#include "tandem/bench/machine.h"
#include "tandem/bench/study/statistics.h"
#include "tandem/bench/table.h"

namespace tandem::bench {
namespace {

using study::Measurement;

std::optional<study::Speedup> speedup_over_eager(const Timing& timing,
                                                 const Measurement& measurement) {
  const auto eager = std::ranges::find(timing.measurements, Mode::eager, &Measurement::mode);
  if (eager == timing.measurements.end() || &*eager == &measurement) return std::nullopt;
  return study::compare(eager->samples_s, measurement.samples_s);
}

Json json_row(const Timing& timing, const Measurement& measurement) {
  const Workload& workload = timing.workload;
  const study::Summary summary = study::summarise(measurement.samples_s);
  Json row = settings_row(workload.name, measurement.mode, timing.flags);
  if (workload.image) row["image_size"] = {workload.image->height, workload.image->width};
  row.update({{"batch", workload.batch},
              {"parameters", workload.parameters},
              {"median_s", summary.median},
              {"mean_s", summary.mean},
              {"stddev_s", summary.stddev},
              {"p99_s", summary.p99},
              {"first_call_s", measurement.first_call_s},
              {"items_per_s", static_cast<double>(workload.batch) / summary.median},
              {"cpu_utilization", measurement.cpu_utilization},
              {"ops", measurement.ops},
              {"kernels", measurement.kernels},
              {"peak_bytes", measurement.peak_bytes}});
  if (measurement.max_rel_error) row["max_rel_error"] = *measurement.max_rel_error;
  if (measurement.plan) {
    row["arena_bytes"] = measurement.plan->arena_bytes;
    row["arena_bound_bytes"] = measurement.plan->arena_bound_bytes;
  }
  if (const auto speedup = speedup_over_eager(timing, measurement)) {
    row["speedup"] = speedup->ratio;
    row["speedup_is_significant"] = speedup->is_significant();
  }
  row["warmup_s"] = measurement.warmup_s;
  row["samples_s"] = measurement.samples_s;
  return row;
}

std::string verdict(const std::optional<study::Speedup>& speedup) {
  if (!speedup) return "";
  if (speedup->low == 0) return "too few samples";
  if (!speedup->is_significant()) return "no difference";
  return speedup->ratio > 1 ? fmt::format("{:.2f}x faster", speedup->ratio)
                            : fmt::format("{:.2f}x slower", 1 / speedup->ratio);
}

void print_table(std::span<const Timing> timings) {
  Table table({"workload", "task", ">batch", "mode", ">median", ">stddev", ">first call",
               ">kernels", ">peak memory", ">error", "against eager"});
  for (const Timing& timing : timings) {
    for (const Measurement& measurement : timing.measurements) {
      const study::Summary summary = study::summarise(measurement.samples_s);
      const bool is_first = &measurement == timing.measurements.data();
      const bool shows_error = measurement.max_rel_error && measurement.mode != Mode::eager;
      table.add({is_first ? timing.workload.name : "", is_first ? timing.flags.task : "",
                 is_first ? count_text(timing.workload.batch) : "", to_string(measurement.mode),
                 seconds_text(summary.median),
                 fmt::format("{:.0f}%", 100 * summary.stddev / summary.mean),
                 seconds_text(measurement.first_call_s), count_text(measurement.kernels),
                 bytes_text(measurement.peak_bytes),
                 shows_error ? fmt::format("{:.1g}", measurement.max_rel_error.value_or(0)) : "",
                 verdict(speedup_over_eager(timing, measurement))});
    }
  }
  fmt::print("{}\n\n", Machine::current().summary());
  table.print();
}

}  // namespace

Timing time_workload(const Flags& flags, const TraceOptions& trace) {
  study::MeasureOptions options{.warmup = flags.warmup, .samples = flags.iters, .trace = trace};
  if (!flags.modes.empty()) options.modes = flags.modes;
  Timing timing{flags, make_workload(flags), {}};
  timing.measurements = study::measure(std::exchange(timing.workload.instantiate, {}),
                                       std::exchange(timing.workload.inputs, {}), options);
  return timing;
}

void print_timings(std::span<const Timing> timings, bool as_json) {
  if (!as_json) {
    print_table(timings);
    return;
  }
  Json rows = Json::array();
  for (const Timing& timing : timings) {
    for (const Measurement& measurement : timing.measurements)
      rows.push_back(json_row(timing, measurement));
  }
  print_json(rows);
}

}  // namespace tandem::bench
