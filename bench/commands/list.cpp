#include "tandem/bench/commands/list.h"

#include <fmt/format.h>

#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/support/rows.h"
#include "tandem/bench/workloads/workloads.h"
#include "tandem/models/nn/init.h"
#include "tandem/models/recipes/internal/onnx_files.h"

namespace tandem::bench {

namespace {

std::vector<nn::NamedVariable> state_of(const std::string& model, const Execution& execution) {
  if (detail::is_model_file(model))
    return detail::load_model_file(model, first_weights("", execution), execution.is_nhwc())
        .state();
  const nn::ShapesOnly shapes_only;
  for (const WorkloadInfo& info : other_workloads()) {
    if (info.name == model)
      return info.model != nullptr ? info.model().state() : std::vector<nn::NamedVariable>();
  }
  const zoo::ModelInfo& info = require_model(model);
  return info.make(info.size).state();
}

void list_variables(const std::string& model, const Session& session) {
  Json rows = Json::array();
  Table table({"variable", "shape", "trainable"});
  for (const auto& [name, variable] : state_of(model, session.execution)) {
    rows.push_back({{"workload", model},
                    {"mode", nullptr},
                    {"variable", name},
                    {"shape", std::vector(variable.shape().begin(), variable.shape().end())},
                    {"trainable", variable.trainable()}});
    table.add({name, to_string(variable.spec()), variable.trainable() ? "yes" : "no"});
  }
  fmt::print("{}", session.json ? report_json(rows) : table.text());
}

}  // namespace

Files files_of(const ListOptions& options, const Session& /*session*/) {
  Files files;
  files.add_model(options.model, "");
  return files;
}

void list_command(const ListOptions& options, const Session& session) {
  if (!options.model.empty()) {
    list_variables(options.model, session);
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
    add(info.name, info.model != nullptr ? detail::count_parameters(info.model().state()) : 0,
        std::string(info.input), info.description);
  }
  for (const zoo::ModelInfo& info : zoo::models()) {
    add(info.name, detail::count_parameters(info.make(info.size).state()),
        fmt::format("Nx{}x{}x{}", info.size.channels, info.size.image.height,
                    info.size.image.width),
        info.description);
  }
  if (session.json) {
    print_json(rows);
  } else {
    fmt::print("{}", table.text());
  }
}

}  // namespace tandem::bench
