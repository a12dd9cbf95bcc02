#include "tandem/bench/rows.h"

#include "tandem/bench/study/internal/machine.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::bench {

decltype(StudyOptions::settings) settings_of(const Flags& flags) {
  return {{"data_format", flags.data_format},
          {"device", flags.device},
          {"kernel_library", flags.kernel_library},
          {"trace_scope", flags.trace_scope},
          {"seed", static_cast<int64_t>(flags.seed)},
          {"weights", flags.weights},
          {"feed", flags.feed},
          {"tf32", flags.tf32 == "on"},
          {"deterministic", flags.deterministic == "on"},
          {"winograd", flags.winograd == "on"},
          {"weights_dtype", flags.weights_dtype}};
}

Json settings_row(const std::string& workload, Mode mode, const Flags& flags) {
  Json row{{"workload", workload},
           {"mode", to_string(mode)},
           {"task", flags.task},
           {"dtype", flags.dtype},
           {"emulated", is_emulated(float_dtype(flags.dtype))},
           {"threads", num_threads()},
           {"dispatch_delay_s", dispatch_delay()}};
  for (const auto& [name, value] : settings_of(flags))
    std::visit([&own = row[name]](const auto& held) { own = held; }, value);
  return row;
}

std::string size_text(Size2d size) { return fmt::format("{}x{}", size.height, size.width); }

void print_json(const Json& rows) { fmt::print("{}", report_json(rows)); }

void print_results(const Flags& flags, const Json& rows, const std::string& tables) {
  fmt::print("{}", flags.json ? report_json(rows) : Machine::current().summary() + "\n\n" + tables);
}

}  // namespace tandem::bench
