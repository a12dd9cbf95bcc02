#include <fmt/format.h>

#include "tandem/bench/commands.h"
#include "tandem/bench/rows.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/workloads/workloads.h"
#include "tandem/models/nn/init.h"

namespace tandem::bench {

void list(const Flags& flags) {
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
    add(info.name, info.model != nullptr ? count_parameters(info.model()) : 0,
        std::string(info.input), info.description);
  }
  for (const zoo::ModelInfo& info : zoo::models()) {
    add(info.name, count_parameters(info.make(info.size)),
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
