#include "tandem/bench/commands.h"
#include "tandem/bench/study/internal/harness.h"
#include "tandem/bench/workloads/workloads.h"
#include "tandem/models/io/internal/file.h"

namespace tandem::bench {

void profile_command(const Flags& flags) {
  std::optional<detail::OutputFile> trace_file;
  if (!flags.trace.empty()) trace_file.emplace(flags.trace);
  Workload workload = make_workload(flags);
  workload.options.modes.clear();
  workload.options.profile = true;
  const Study result = run_study(workload.options, workload.subject);
  if (trace_file && result.profile) {
    trace_file->write(result.profile->trace_json());
    trace_file->commit();
  }
  fmt::print("{}", flags.json ? result.json() : result.text());
}

}  // namespace tandem::bench
