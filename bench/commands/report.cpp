#include "tandem/bench/commands/report.h"

#include <cmath>

#include "tandem/bench/report/charts.h"
#include "tandem/bench/report/result_file.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/models/io/internal/file.h"

namespace tandem::bench {
namespace {

using Rows = std::vector<Json>;

std::string count_label(double value) { return count_text(std::llround(value)); }
std::string bytes_label(double value) { return bytes_text(std::llround(value)); }

std::string field_text(const Json& row, const char* key) {
  if (!row.contains(key) || row[key].is_null()) return "";
  return row[key].is_string() ? row[key].get<std::string>() : row[key].dump();
}

std::string case_name(const Json& row) {
  std::string name = field_text(row, "workload");
  for (const char* key : {"env", "task"})
    name += row.contains(key) ? ", " + field_text(row, key) : "";
  if (row.contains("label") && row.contains("image_size"))
    name += ", " + field_text(row, "image_size");
  if (row.contains("batch")) name += ", batch " + count_label(row["batch"]);
  if (row.value("dtype", "f32") != "f32") name += ", " + field_text(row, "dtype");
  if (const std::string stored = row.value("weights_dtype", "f32");
      stored != "f32" && stored != row.value("dtype", "f32"))
    name += ", " + stored + " weights";
  if (row.value("data_format", "nchw") != "nchw") name += ", " + field_text(row, "data_format");
  if (row.contains("step_losses")) name += ", to step " + field_text(row, "steps");
  const double delay = row.value("dispatch_delay_s", 0.0);
  return delay == 0 ? name : fmt::format("{}, delayed {}", name, seconds_text(delay));
}

std::string runner_name(const Json& row) {
  return (row.contains("framework") ? field_text(row, "framework") + " " : "") +
         field_text(row, row.contains("label") && !row.contains("median_s") ? "label" : "mode");
}

// The rows that have `field`, by case, in order of appearance.
std::vector<std::pair<std::string, Rows>> cases_with(const Rows& rows, const char* field) {
  std::vector<std::pair<std::string, Rows>> cases;
  std::map<std::string, size_t> places;
  for (const Json& row : rows) {
    if (!row.contains(field)) continue;
    const auto [place, is_new] = places.try_emplace(case_name(row), cases.size());
    if (is_new) cases.push_back({place->first, {}});
    cases[place->second].second.push_back(row);
  }
  return cases;
}

Series& series_named(std::vector<Series>& series, const std::string& name) {
  const auto found = std::ranges::find(series, name, &Series::name);
  return found != series.end() ? *found : series.emplace_back(Series{name, {}});
}

std::string cost_against_size(const Rows& rows) {
  std::string charts;
  for (const auto& [name, members] : cases_with(rows, "elements")) {
    std::vector<Series> series;
    for (const Json& row : members)
      series_named(series, runner_name(row))
          .points.emplace_back(row["elements"], row.at("median_s"));
    for (const Json& row : members) {
      if (row.contains("kernel_s") && row.at("mode") == members[0].at("mode"))
        series_named(series, "kernel alone").points.emplace_back(row["elements"], row["kernel_s"]);
    }
    charts += line_chart(name, {"elements", count_label, true}, {"time per op", seconds_text, true},
                         series);
  }
  return charts;
}

std::string savings_by_cause(const Rows& rows) {
  const std::vector<std::string> causes{"dispatch", "simplification", "folding",
                                        "fusion",   "planning",       "codegen"};
  std::vector<Bar> bars;
  for (const Json& row : rows) {
    if (!row.contains("savings")) continue;
    const double eager = row.at("eager_s");
    const double graph = row.at("graph_s");
    Bar& bar = bars.emplace_back(
        Bar{case_name(row), {}, fmt::format("{} to {}", seconds_text(eager), seconds_text(graph))});
    for (const std::string& cause : causes)
      bar.parts.push_back(row["savings"].value(cause, 0.0) / eager);
    bar.parts.push_back(graph / eager);
  }
  std::vector<std::string> legend = causes;
  legend.emplace_back("left in the graph");
  return bars.empty()
             ? ""
             : bar_chart("Shares of eager time that a graph saves, by cause", legend, bars);
}

std::string time_bars(const Rows& rows, bool of_peers) {
  std::string charts;
  for (const char* field : {"median_s", "wall_s", "wall_time"}) {
    for (const auto& [name, members] : cases_with(rows, field)) {
      std::vector<Bar> bars;
      for (const Json& row : members) {
        if (row.contains("elements") || row.contains("framework") != of_peers) continue;
        const std::string wins =
            row.contains("win_rate")
                ? fmt::format(", wins {:.1f}%", 100 * row["win_rate"].get<double>())
                : "";
        bars.push_back({runner_name(row),
                        {row[field].get<double>()},
                        seconds_text(row[field]) + wins,
                        row.value("framework", "tandem") == "tandem" ? 0U : 5U});
      }
      if (!bars.empty()) charts += bar_chart(name, {}, bars);
    }
  }
  return charts;
}

std::string warmup_curves(const Rows& rows) {
  std::string charts;
  for (const auto& [name, members] : cases_with(rows, "warmup_s")) {
    std::vector<Series> series;
    for (const Json& row : members) {
      auto& points =
          series.emplace_back(Series{runner_name(row), {{1, row.at("first_call_s").get<double>()}}})
              .points;
      for (const Json& seconds : row["warmup_s"]) points.emplace_back(points.size() + 1, seconds);
    }
    charts += line_chart(name, {"the first call, then each warm-up sample", count_label, true},
                         {"time per iteration", seconds_text, true}, series);
  }
  return charts;
}

std::string memory_over_time(const Rows& rows) {
  std::string charts;
  for (const auto& [name, members] : cases_with(rows, "resident_bytes")) {
    std::vector<Series> series;
    for (const Json& row : members) {
      const Json& readings = row["resident_bytes"];
      const double spacing =
          row.at("episodes").get<double>() / static_cast<double>(readings.size());
      auto& points = series.emplace_back(Series{runner_name(row), {}}).points;
      for (const Json& bytes : readings)
        points.emplace_back(spacing * static_cast<double>(points.size() + 1), bytes);
    }
    charts += line_chart(name, {"episode", count_label}, {"resident memory", bytes_label}, series);
  }
  return charts;
}

std::string loss_curves(const Rows& rows) {
  std::string charts;
  for (const auto& [name, members] : cases_with(rows, "step_losses")) {
    std::vector<Series> series;
    for (const Json& row : members) {
      auto& points = series.emplace_back(Series{runner_name(row), {}}).points;
      for (const Json& loss : row["step_losses"])
        points.emplace_back(row.value("first_step", 0U) + points.size() + 1, loss);
    }
    const auto loss_label = [](double loss) { return fmt::format("{:.3g}", loss); };
    charts += line_chart(name, {"step", count_label}, {"the step's own loss", loss_label}, series);
  }
  return charts;
}

std::string sections_of(const Rows& rows) {
  std::string html;
  const auto add = [&](const char* heading, const char* explanation, const std::string& charts) {
    if (!charts.empty())
      html += fmt::format("<h2>{}</h2>\n<p>{}</p>\n{}", heading, explanation, charts);
  };
  add("Savings by cause",
      "Each cause is measured by switching it on after those before it. One that cost time is not "
      "drawn, so its bar is longer.",
      savings_by_cause(rows));
  add("Cost against size",
      "Where a line is flat, the op costs only its dispatch. Training adds the tape and the "
      "backward pass.",
      cost_against_size(rows));
  add("Modes", "Shorter is faster.", time_bars(rows, false));
  add("Peers", "The same weights and inputs, on equal threads. Shorter is faster.",
      time_bars(rows, true));
  add("Warm-up", "The first call includes tracing and packing weights.", warmup_curves(rows));
  add("Training", "Modes that take the same steps share one line.", loss_curves(rows));
  add("Memory over time", "The whole process, during training.", memory_over_time(rows));
  return html;
}

}  // namespace

Files files_of(const ReportOptions& options, const Session& /*session*/) {
  Files files{.outputs = {{"--output", options.output}}, .overwrites = options.overwrites};
  files.add_inputs(options.results);
  return files;
}

void report_command(const ReportOptions& options, const Session& /*session*/) {
  Rows rows;
  std::string sources;
  for (const std::string& path : options.results) {
    const ResultFile file = read_results(path);
    const Rows own(file.rows.begin(), file.rows.end());
    try {
      if (sections_of(own).empty())
        fail(
            "{}: has nothing to chart; use the --json of run, profile, dispatch, fit, dqn or "
            "compare",
            path);
    } catch (const Json::exception& error) {
      fail("{}: a row is incomplete ({}); write it with --json", path, error.what());
    }
    rows.insert(rows.end(), own.begin(), own.end());
    sources += fmt::format(
        "<li>{}: {}, {} thread(s)</li>\n", escaped(std::filesystem::path(path).filename().string()),
        escaped(field_text(file.machine, "cpu")), escaped(field_text(file.machine, "threads")));
  }
  detail::OutputFile page(options.output);
  page.write(fmt::format(R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tandem results</title>
<style>
body {{ font-family: sans-serif; color: #222; background: #fff; max-width: 1000px; margin: 2em auto; padding: 0 1em; }}
svg {{ max-width: 100%; height: auto; margin: 4px; vertical-align: top; }}
h2 {{ margin-top: 1.6em; border-bottom: 1px solid #ddd; }}
</style>
<h1>Tandem results</h1>
<ul>
{}</ul>
{}</html>
)",
                         sources, sections_of(rows)));
  page.commit();
}

}  // namespace tandem::bench
