#include "tandem/bench/rows.h"

#include "tandem/models/io/internal/file.h"

namespace tandem::bench {
namespace {

constexpr uint64_t max_file_bytes = uint64_t{256} << 20U;
constexpr int max_depth = 16;

}  // namespace

std::map<std::string, std::string> settings_of(const Flags& flags) {
  return {{"data_format", flags.data_format},
          {"device", flags.device},
          {"kernel_library", flags.kernel_library},
          {"trace_scope", flags.trace_scope},
          {"seed", std::to_string(flags.seed)},
          {"weights", flags.weights},
          {"feed", flags.feed},
          {"tf32", flags.tf32},
          {"deterministic", flags.deterministic},
          {"winograd", flags.winograd},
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
  for (const auto& [name, value] : settings_of(flags)) row[name] = value;
  return row;
}

void print_json(const Json& rows) { fmt::print("{}", report_json(rows)); }

ResultFile read_results(const std::string& path) {
  detail::InputFile file(path);
  if (file.remaining() > max_file_bytes)
    file.fail("has {} bytes; a result file may have {}", file.remaining(), max_file_bytes);
  const auto refuse_nesting = [&](int depth, Json::parse_event_t, const Json&) {
    if (depth > max_depth) file.fail("nests too deeply to be a result file");
    return true;
  };
  try {
    const Json report =
        Json::parse(file.read_bytes(file.remaining(), "the results"), refuse_nesting);
    if (report.at("schema") != 1)
      file.fail("has schema {}, and this bench reads schema 1; use a newer one",
                report.at("schema").dump());
    const Json& rows = report.at("results");
    const auto is_row = [](const Json& row) { return row.at("workload").is_string(); };
    if (!rows.is_array() || !std::ranges::all_of(rows, is_row))
      file.fail("its results are not rows with a workload; write it with --json");
    return {report.value("machine", Json::object()), rows};
  } catch (const Json::exception& error) {
    file.fail("is not a result file ({}); write it with --json", error.what());
  }
}

Json identity_of(const Json& row) {
  Json identity = Json::object();
  for (
      const char* key :
      {"workload",         "mode",     "task",      "batch",         "elements",      "image_size",
       "input_shapes",     "label",    "dtype",     "data_format",   "device",        "threads",
       "kernel_library",   "winograd", "feed",      "tf32",          "deterministic", "trace_scope",
       "dispatch_delay_s", "env",      "framework", "weights_dtype", "data",          "optimizer",
       "first_step",       "steps"}) {
    if (row.contains(key)) identity[key] = row[key];
  }
  return identity;
}

}  // namespace tandem::bench
