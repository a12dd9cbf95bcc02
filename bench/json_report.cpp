#include "tandem/bench/json_report.h"

#include <fmt/format.h>

#include "tandem/bench/machine.h"
#include "tandem/runtime/settings.h"

namespace tandem::bench {

Json settings_row(const std::string& workload, Mode mode, const Flags& flags) {
  return {{"workload", workload},
          {"mode", to_string(mode)},
          {"task", flags.task},
          {"dtype", flags.dtype},
          {"data_format", flags.data_format},
          {"device", flags.device},
          {"threads", num_threads()},
          {"kernel_library", flags.kernel_library},
          {"seed", flags.seed},
          {"weights", flags.weights.empty() ? Json() : Json(flags.weights)}};
}

void print_json(const Json& results) {
  const Machine machine = Machine::current();
  const Json report{{"schema", 1},
                    {"machine",
                     {{"cpu", machine.cpu},
                      {"vectors", machine.vectors},
                      {"system", machine.system},
                      {"cores", machine.cores},
                      {"threads", machine.threads},
                      {"flushes_denormals", machine.flushes_denormals},
                      {"compiler", __VERSION__},
                      {"onednn", has_onednn()},
                      {"tandem", TANDEM_VERSION}}},
                    {"results", results}};
  // File names and labels need not be UTF-8.
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace tandem::bench
