#include "tandem/bench/commands/dispatch.h"

#include <fmt/ranges.h>

#include <cmath>

#include "tandem/bench/micro/op_cases.h"
#include "tandem/bench/micro/stages.h"
#include "tandem/bench/study/internal/runnable.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/support/rows.h"
#include "tandem/bench/support/terminal.h"
#include "tandem/ops/internal/registry.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

std::vector<std::string> chosen_ops(const DispatchOptions& options) {
  if (options.ops.empty()) return {"add", "exp", "relu", "sum", "slice", "matmul", "conv2d"};
  std::vector<std::string> all;
  for (const Op* op : registered_ops()) all.emplace_back(op->name);
  if (options.ops == std::vector<std::string>{"all"}) return all;
  for (const std::string& name : options.ops) {
    if (std::ranges::count(all, name) == 0)
      throw UsageError(
          fmt::format("there is no op '{}'; use all, or some of {}", name, fmt::join(all, ", ")));
  }
  return options.ops;
}

Json time_row(const std::string& name, Mode mode, const Session& session, int64_t elements,
              const MicroTime& time) {
  Json row = settings_row(name, mode, session);
  row.update({{"elements", elements}, {"median_s", time.median_s}, {"stddev_s", time.stddev_s}});
  if (time.instructions) row["instructions"] = *time.instructions;
  return row;
}

// The rows of one op at one size, and its line of the table.
void time_op(const std::string& name, int64_t elements, const Session& session, Json& rows,
             Table& table) {
  const OpSample sample = sample_of(name, elements);
  const std::vector<Mode> modes = session.execution.modes_or({all_modes.begin(), all_modes.end()});
  const std::vector<MicroCase> cases = cases_of(sample, modes);
  const std::vector<MicroTime> times = time_cases(cases, session.timing.iters.value_or(5), 0.004);
  std::vector<std::string> line{name, count_text(elements), seconds_text(times[0].median_s)};
  for (size_t i = 1; i < times.size(); ++i) {
    Json& row = rows.emplace_back(
        time_row(name, modes[(i - 1) % modes.size()], session, elements, times[i]));
    row["task"] = i <= modes.size() ? "infer" : "train";
    if (i <= modes.size()) row["kernel_s"] = times[0].median_s;
    line.push_back(seconds_text(times[i].median_s));
  }
  table.add(line);
}

// Dispatch costs the same at every size, so it is eager less the kernel at the smallest. It is a
// tenth of the op where the kernel takes nine times as long, which is found between two sizes.
std::optional<int64_t> size_where_dispatch_is_a_tenth(const std::vector<const Json*>& eager) {
  const auto of = [&](size_t i, const char* field) { return eager[i]->at(field).get<double>(); };
  const double wanted = 9 * (of(0, "median_s") - of(0, "kernel_s"));
  for (size_t i = 0; i < eager.size(); ++i) {
    if (of(i, "kernel_s") < wanted) continue;
    if (i == 0) return std::llround(of(0, "elements"));
    const double part =
        (wanted - of(i - 1, "kernel_s")) / (of(i, "kernel_s") - of(i - 1, "kernel_s"));
    return std::llround(std::lerp(of(i - 1, "elements"), of(i, "elements"), part));
  }
  return std::nullopt;
}

std::string add_crossovers(const std::vector<std::string>& names, Json& rows) {
  Table table({"op", ">eager dispatch", ">instructions", ">under 10% of the op from"});
  for (const std::string& name : names) {
    const auto is_eager = [&](const Json& row) {
      return row["workload"] == name && row["mode"] == "eager" && row["task"] == "infer";
    };
    std::vector<const Json*> eager;
    for (const Json& row : rows) {
      if (is_eager(row)) eager.push_back(&row);
    }
    if (eager.empty()) return "";
    const std::optional<int64_t> size = size_where_dispatch_is_a_tenth(eager);
    const Json& first = *eager[0];
    table.add(
        {name, seconds_text(first["median_s"].get<double>() - first["kernel_s"].get<double>()),
         first.contains("instructions") ? fmt::format("{:.0f}", first["instructions"].get<double>())
                                        : "",
         size ? count_text(*size) + " elements" : "no size measured"});
    for (Json& row : rows) {
      if (is_eager(row)) row["dispatch_under_10_percent_elements"] = size ? Json(*size) : Json();
    }
  }
  return fmt::format("\n{}", table.text());
}

// The stages go on the row of a one-element eager add, if there is one.
std::string add_stages(Json& rows) {
  Table table({"a one-element eager add", ">time", ">instructions", ""});
  Json stages = Json::object();
  for (const auto& [name, time, note] : time_stages()) {
    table.add({name, seconds_text(time.median_s),
               time.instructions ? fmt::format("{:.0f}", *time.instructions) : "", note});
    std::string field = name;
    std::ranges::replace(field, ' ', '_');
    stages[field] = {{"median_s", time.median_s},
                     {"instructions", time.instructions ? Json(*time.instructions) : Json()}};
  }
  for (Json& row : rows) {
    if (row["workload"] == "add" && row["mode"] == "eager" && row["task"] == "infer" &&
        row["elements"] == 1)
      row["stages"] = stages;
  }
  return fmt::format("\n{}", table.text());
}

}  // namespace

void dispatch_command(const DispatchOptions& options, const Session& session) {
  const std::vector<std::string> names = chosen_ops(options);
  std::vector<int64_t> sizes = options.elements;
  std::ranges::sort(sizes);
  std::vector<std::string> headings{"op", ">elements", ">kernel alone"};
  for (const char* task : {"", "+grad "}) {
    for (const Mode mode : session.execution.modes_or({all_modes.begin(), all_modes.end()})) {
      require_mode(mode);
      headings.push_back(fmt::format(">{}{}", task, to_string(mode)));
    }
  }
  Table table(headings);
  Json rows = Json::array();
  for (size_t i = 0; i < names.size(); ++i) {
    note("[{}/{}] {}", i + 1, names.size(), names[i]);
    for (const int64_t elements : sizes) time_op(names[i], elements, session, rows, table);
  }
  std::string text = table.text();
  text +=
      "\n+grad adds the tape and the backward pass. In replay and graph mode each op is a "
      "traced\nfunction of its own, so the time is that of a whole call.\n";
  text += add_crossovers(names, rows);
  if (default_device().is_cpu()) text += add_stages(rows);
  print_results(session, rows, text);
}

}  // namespace tandem::bench
