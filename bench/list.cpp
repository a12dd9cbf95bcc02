#include <fmt/format.h>

#include "tandem/bench/commands.h"
#include "tandem/bench/rows.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/workloads/onnx.h"
#include "tandem/models/nn/init.h"

namespace tandem::bench {

namespace {

std::vector<nn::NamedVariable> state_of(const Flags& flags) {
  if (is_model_file(flags.workload)) return load_model_file(flags).state();
  const nn::ShapesOnly shapes_only;
  for (const WorkloadInfo& info : other_workloads()) {
    if (info.name == flags.workload)
      return info.model != nullptr ? info.model().state() : std::vector<nn::NamedVariable>();
  }
  const zoo::ModelInfo& info = require_model(flags.workload);
  return info.make(info.size).state();
}

void list_variables(const Flags& flags) {
  Json rows = Json::array();
  Table table({"variable", "shape", "trainable"});
  for (const auto& [name, variable] : state_of(flags)) {
    rows.push_back({{"workload", flags.workload},
                    {"mode", nullptr},
                    {"variable", name},
                    {"shape", std::vector(variable.shape().begin(), variable.shape().end())},
                    {"trainable", variable.trainable()}});
    table.add({name, to_string(variable.spec()), variable.trainable() ? "yes" : "no"});
  }
  fmt::print("{}", flags.json ? report_json(rows) : table.text());
}

}  // namespace

void list(const Flags& flags) {
  if (!flags.workload.empty()) {
    list_variables(flags);
    return;
  }
  Json rows = Json::array();
  Table table({"workload", ">parameters", "input", "what it is"});
  const auto add = [&](std::string_view name, int64_t parameters, const std::string& input,
                       std::string_view description) {
    rows.push_back({{"workload", name},
                    {"mode", nullptr},
                    {"parameters", parameters},
                    {"input", input},
                    {"description", description}});
    table.add({std::string(name), count_text(parameters), input, std::string(description)});
  };
  const nn::ShapesOnly shapes_only;
  for (const WorkloadInfo& info : other_workloads()) {
    add(info.name, info.model != nullptr ? count_parameters(info.model().state()) : 0,
        std::string(info.input), info.description);
  }
  for (const zoo::ModelInfo& info : zoo::models()) {
    add(info.name, count_parameters(info.make(info.size).state()),
        fmt::format("Nx{}x{}x{}", info.size.channels, info.size.image.height,
                    info.size.image.width),
        info.description);
  }
  if (flags.json) {
    print_json(rows);
  } else {
    fmt::print("{}", table.text());
  }
}

}  // namespace tandem::bench
