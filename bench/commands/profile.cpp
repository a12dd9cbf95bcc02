#include "tandem/bench/commands/profile.h"

#include "tandem/bench/study/internal/harness.h"
#include "tandem/bench/workloads/workloads.h"
#include "tandem/models/io/internal/file.h"

namespace tandem::bench {

Files files_of(const ProfileOptions& options, const Session& /*session*/) {
  Files files{.outputs = {{"--trace", options.trace}}, .overwrites = options.overwrites};
  files.add_model(options.workload.model.name, options.workload.model.weights);
  files.add_input_tensors(options.workload.inputs);
  return files;
}

void profile_command(const ProfileOptions& options, const Session& session) {
  std::optional<detail::OutputFile> trace_file;
  if (!options.trace.empty()) trace_file.emplace(options.trace);
  Workload workload = make_workload(options.workload, session);
  workload.options.modes.clear();
  workload.options.profile = true;
  const Study result = run_study(workload.options, workload.subject);
  if (trace_file && result.profile) {
    trace_file->write(result.profile->trace_json());
    trace_file->commit();
  }
  fmt::print("{}", session.json ? result.json() : result.text());
}

}  // namespace tandem::bench
