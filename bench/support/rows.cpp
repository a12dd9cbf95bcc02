#include "tandem/bench/support/rows.h"

#include "tandem/bench/study/internal/machine.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/profiler.h"

namespace tandem::bench {

decltype(StudyOptions::settings) settings_of(const Session& session, const std::string& weights) {
  const Execution& execution = session.execution;
  return {{"data_format", execution.data_format},
          {"device", execution.device},
          {"kernel_library", execution.kernel_library},
          {"trace_scope", std::string("step")},
          {"seed", static_cast<int64_t>(execution.seed)},
          {"weights", weights},
          {"feed", session.timing.feed},
          {"tf32", execution.tf32 == "on"},
          {"deterministic", execution.deterministic == "on"},
          {"winograd", execution.winograd == "on"},
          {"weights_dtype", execution.weights_dtype}};
}

Json settings_row(const std::string& workload, Mode mode, const Session& session,
                  const std::string& weights) {
  Json row{{"workload", workload},
           {"mode", to_string(mode)},
           {"task", "infer"},
           {"dtype", session.execution.dtype},
           {"emulated", is_emulated(float_dtype(session.execution.dtype))},
           {"threads", num_threads()},
           {"dispatch_delay_s", dispatch_delay()}};
  for (const auto& [name, value] : settings_of(session, weights))
    std::visit([&own = row[name]](const auto& held) { own = held; }, value);
  return row;
}

std::string size_text(Size2d size) { return fmt::format("{}x{}", size.height, size.width); }

void print_json(const Json& rows) { fmt::print("{}", report_json(rows)); }

void print_results(const Session& session, const Json& rows, const std::string& tables) {
  fmt::print("{}",
             session.json ? report_json(rows) : Machine::current().summary() + "\n\n" + tables);
}

}  // namespace tandem::bench
