#include <fmt/format.h>

#include <filesystem>

#include "tandem/bench/commands.h"
#include "tandem/bench/timing.h"
#include "tandem/graph/graph.h"
#include "tandem/models/io/internal/file.h"
#include "tandem/models/io/npy.h"

namespace tandem::bench {
namespace {

TraceOptions dumping_to(const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  return {.on_pass = [folder, count = 0](const std::string& pass, const Graph& graph) mutable {
    const auto write = [&](const char* extension, const std::string& text) {
      detail::OutputFile file(folder / fmt::format("{}-{}.{}", count, pass, extension));
      file.write(text);
      file.commit();
    };
    write("txt", to_text(graph));
    write("dot", to_dot(graph));
    ++count;
  }};
}

}  // namespace

void run(const Flags& flags) {
  if (flags.outputs.size() > 1)
    throw UsageError(fmt::format("{} has one output, but --output is given {} times",
                                 flags.workload, flags.outputs.size()));
  if (!flags.dump_graph.empty() && !flags.modes.empty() &&
      std::ranges::count(flags.modes, Mode::graph) == 0) {
    throw UsageError("--dump-graph needs graph among the modes");
  }
  for (const std::string& path : flags.outputs) const detail::OutputFile can_be_written(path);

  const Timing timing = time_workload(
      flags, flags.dump_graph.empty() ? TraceOptions() : dumping_to(flags.dump_graph));
  for (size_t i = 0; i < flags.outputs.size(); ++i)
    save_npy(flags.outputs[i], timing.measurements.back().outputs[i]);
  print_timings({&timing, 1}, flags.json);
}

}  // namespace tandem::bench
