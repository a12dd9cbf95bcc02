#include "tandem/bench/outputs.h"

#include "tandem/bench/commands.h"
#include "tandem/bench/workloads/onnx.h"
#include "tandem/models/data/image.h"
#include "tandem/models/io/darknet.h"
#include "tandem/models/io/internal/tensor_store.h"

namespace tandem::bench {
namespace {

namespace fs = std::filesystem;

struct File {
  std::string flag;
  fs::path path;
};

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

// With links followed, also if the file, or a folder on the way, does not exist yet.
fs::path resolved(const fs::path& path) {
  std::error_code error;
  fs::path whole;
  for (const fs::path& part : fs::absolute(path, error)) {
    whole = fs::weakly_canonical(whole / part, error);
    if (error) return path;
  }
  return whole;
}

// The run may make the folder that a path such as `new/../file` lacks.
std::vector<File> where_they_will_lead(std::vector<File> files) {
  std::erase_if(files, [](const File& file) { return file.path.empty(); });
  for (File& file : files) {
    if (!is_there(file.path) && is_there(resolved(file.path))) file.path = resolved(file.path);
  }
  return files;
}

bool is_same(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  return fs::equivalent(a, b, ignored);
}

// Of NAME=FILE or FILE. The names are not known before the model is loaded, and may have slashes,
// as PyTorch's do. So any further reading that leads to a file counts too.
void add_readings(std::vector<File>& files, const char* flag, const std::string& text) {
  const size_t equals = text.find('=');
  std::error_code ignored;
  const bool is_path =
      equals == std::string::npos ||
      (text.find('/') < equals && fs::exists(fs::path(text).parent_path(), ignored));
  const size_t start = is_path ? 0 : equals + 1;
  files.push_back({flag, text.substr(start)});
  if (text.starts_with("./") || text.starts_with("../")) return;
  for (size_t at = text.find('=', start); at != std::string::npos; at = text.find('=', at + 1)) {
    if (is_there(resolved(text.substr(at + 1)))) files.push_back({flag, text.substr(at + 1)});
  }
}

std::vector<File> inputs_of(const Flags& flags) {
  std::vector<File> files{
      {"--weights", flags.weights}, {"--labels", flags.labels}, {"--data", flags.fit.data}};
  if (flags.fit.data == "synthetic") files.pop_back();
  if (is_model_file(flags.workload)) files.push_back({"the model", flags.workload});
  for (const std::string& file : flags.files) files.push_back({"the input", file});
  for (const std::string& file : flags.inputs) add_readings(files, "--input", file);
  return where_they_will_lead(files);
}

// A resumed run's checkpoint is the one file that is meant to be read and then replaced.
std::optional<fs::path> resumed_checkpoint(const FitFlags& fit) {
  if (!fit.resume) return std::nullopt;
  if (fit.checkpoint.empty()) return *fit.resume;
  if (fit.resume->empty() || is_same(*fit.resume, fit.checkpoint)) return fit.checkpoint;
  return std::nullopt;
}

std::vector<File> outputs_of(Command command, const Flags& flags) {
  std::vector<File> files{
      {"--checkpoint", resumed_checkpoint(flags.fit).value_or(flags.fit.checkpoint)},
      {"--save-case", flags.save_case},
      {"--trace", flags.trace}};
  for (const fs::path& path :
       command == detect ? drawing_paths(flags) : std::vector<fs::path>{flags.output})
    files.push_back({"--output", path});
  for (const std::string& file : flags.outputs) add_readings(files, "--output", file);
  for (const char* log : {"metric.log", "benchmark_run.log"}) {
    if (flags.fit.log_dir.empty()) break;
    files.push_back({"--log-dir", fs::path(flags.fit.log_dir) / log});
    for (const Mode mode : std::set(flags.modes.begin(), flags.modes.end()))
      files.push_back({"--log-dir", fs::path(flags.fit.log_dir) / to_string(mode) / log});
  }
  std::error_code ignored;
  for (const fs::directory_entry& entry :
       fs::directory_iterator(resolved(flags.dump_graph), ignored)) {
    const fs::path& path = entry.path();
    const bool is_numbered = path.filename().string().find_first_of("0123456789") == 0;
    if (is_numbered && (path.extension() == ".txt" || path.extension() == ".dot"))
      files.push_back({"--dump-graph", path});
  }
  return where_they_will_lead(files);
}

// A case is only a result. So is a file that `export` made, which it may make again; but random
// weights never pass for Darknet's.
bool holds_weights(const fs::path& path, Command command, const Flags& flags) {
  try {
    return !detail::TensorStore(path).metadata().contains("tandem.case_version");
  } catch (const Error&) {
    if (is_darknet_file(path)) return command != export_command || flags.weights.empty();
    // An ONNX file's external weights lie beside it.
    if (path.string().ends_with(".onnx.data") || path.extension() == ".onnx_data") return true;
    return path.extension() == ".onnx" && command != export_command;
  }
}

bool lies_in(const fs::path& folder, const fs::path& file) {
  const fs::path inner = resolved(file).lexically_relative(resolved(folder));
  return !inner.empty() && *inner.begin() != "..";
}

void require_apart(const File& output, const File& input) {
  if (is_same(output.path, input.path)) {
    throw UsageError(fmt::format("{} {} would replace {} {}; give the output another name",
                                 output.flag, output.path.string(), input.flag,
                                 input.path.string()));
  }
}

void require_dispensable(const File& output, Command command, const Flags& flags) {
  const bool is_checkpoint = output.flag == "--checkpoint";
  if (is_checkpoint && resumed_checkpoint(flags.fit)) return;
  if (fs::is_empty(output.path)) return;
  const bool has_weights = holds_weights(output.path, command, flags);
  // Pictures are read only as they are needed, which may be after the first checkpoint.
  if (is_checkpoint && is_image_name(output.path) && lies_in(flags.fit.data, output.path))
    throw UsageError(
        fmt::format("--checkpoint {} would replace a file of --data {}; give it another name",
                    output.path.string(), flags.fit.data));
  if (!flags.overwrites && (has_weights || is_checkpoint)) {
    throw UsageError(
        fmt::format("{} {} exists{}; {}give another name, or replace it with --overwrite",
                    output.flag, output.path.string(), has_weights ? ", and holds weights" : "",
                    is_checkpoint && !flags.fit.resume ? "continue it with --resume, " : ""));
  }
}

}  // namespace

std::vector<fs::path> drawing_paths(const Flags& flags) {
  if (flags.output.empty()) return {};
  if (is_image_name(flags.output)) {
    if (flags.files.size() > 1) throw UsageError("for several pictures, --output names a folder");
    return {flags.output};
  }
  if (fs::path(flags.output).has_extension() && !fs::is_directory(flags.output))
    throw UsageError("--output is a .png or .jpg file, or a folder");
  std::vector<fs::path> paths;
  paths.reserve(flags.files.size());
  for (const fs::path file : flags.files)
    paths.push_back(flags.output / file.filename().replace_extension(".png"));
  return paths;
}

OutputGuard::OutputGuard(Command command, const Flags& flags) {
  if (!flags.is_first_rank()) return;
  // By where they lead, and then by size, so that thousands of pictures are not compared in pairs.
  std::map<fs::path, std::string> flag_of;
  std::multimap<uintmax_t, File> replaced;
  for (const File& output : outputs_of(command, flags)) {
    if (const auto [other, is_new] = flag_of.try_emplace(resolved(output.path), output.flag);
        !is_new) {
      throw UsageError(fmt::format("{} and {} would both write {}; give each its own name",
                                   other->second, output.flag, output.path.string()));
    }
    if (is_there(output.path)) replaced.emplace(fs::file_size(output.path), output);
  }
  const auto check = [](const std::multimap<uintmax_t, File>& outputs, const File& input) {
    std::error_code ignored;
    const auto [first, last] = outputs.equal_range(fs::file_size(input.path, ignored));
    for (auto output = first; output != last; ++output) require_apart(output->second, input);
  };
  for (const File& input : inputs_of(flags)) check(replaced, input);
  for (const auto& [size, output] : replaced) require_dispensable(output, command, flags);
  if (resumed_checkpoint(flags.fit))
    std::erase_if(replaced, [](const auto& entry) { return entry.second.flag == "--checkpoint"; });
  if (!replaced.empty())
    detail::set_input_guard([=](const fs::path& path) { check(replaced, {"the input", path}); });
}

OutputGuard::~OutputGuard() { detail::set_input_guard(nullptr); }

}  // namespace tandem::bench
