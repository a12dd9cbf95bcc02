#include "tandem/bench/support/outputs.h"

#include "tandem/bench/support/session.h"
#include "tandem/models/data/image.h"
#include "tandem/models/io/darknet.h"
#include "tandem/models/io/internal/tensor_store.h"
#include "tandem/models/recipes/internal/onnx_files.h"

namespace tandem::bench {
namespace {

namespace fs = std::filesystem;

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

// The run may make the folder that a path such as `new/../file` lacks.
std::vector<File> where_they_will_lead(std::vector<File> files) {
  std::erase_if(files, [](const File& file) { return file.path.empty(); });
  for (File& file : files) {
    if (!is_there(file.path) && is_there(resolved(file.path))) file.path = resolved(file.path);
  }
  return files;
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

// A case is only a result. So is a file that `export` made, which it may make again; but random
// weights never pass for Darknet's.
bool holds_weights(const fs::path& path, const Files& files) {
  try {
    return !detail::TensorStore(path).metadata().contains("tandem.case_version");
  } catch (const Error&) {
    if (is_darknet_file(path)) return !files.remakes_darknet;
    // An ONNX file's external weights lie beside it.
    if (path.string().ends_with(".onnx.data") || path.extension() == ".onnx_data") return true;
    return path.extension() == ".onnx" && !files.remakes_onnx;
  }
}

bool lies_in(const fs::path& folder, const fs::path& file) {
  const fs::path inner = resolved(file).lexically_relative(resolved(folder));
  return !inner.empty() && *inner.begin() != "..";
}

void require_apart(const File& output, const File& input) {
  if (is_same_file(output.path, input.path)) {
    throw UsageError(fmt::format("{} {} would replace {} {}; give the output another name",
                                 output.flag, output.path.string(), input.flag,
                                 input.path.string()));
  }
}

void require_dispensable(const File& output, const Files& files) {
  const bool is_checkpoint = output.flag == "--checkpoint";
  if (is_checkpoint && files.continues_checkpoint) return;
  if (fs::is_empty(output.path)) return;
  const bool has_weights = holds_weights(output.path, files);
  // Pictures are read only as they are needed, which may be after the first checkpoint.
  if (is_checkpoint && is_image_name(output.path) && lies_in(files.data, output.path))
    throw UsageError(
        fmt::format("--checkpoint {} would replace a file of --data {}; give it another name",
                    output.path.string(), files.data.string()));
  if (!files.overwrites && (has_weights || is_checkpoint)) {
    throw UsageError(
        fmt::format("{} {} exists{}; {}give another name, or replace it with --overwrite",
                    output.flag, output.path.string(), has_weights ? ", and holds weights" : "",
                    is_checkpoint && !files.resumes ? "continue it with --resume, " : ""));
  }
}

}  // namespace

void Files::add_model(const std::string& model, const std::string& weights,
                      const std::string& labels) {
  const std::string file = detail::is_model_file(model) ? model : "";
  inputs.insert(inputs.end(), {{"--weights", weights}, {"--labels", labels}, {"the model", file}});
  suspects.insert(suspects.end(), {weights, labels, file});
}

void Files::add_inputs(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) inputs.push_back({"the input", path});
}

void Files::add_input_tensors(const std::vector<std::string>& texts) {
  for (const std::string& text : texts) add_readings(inputs, "--input", text);
  suspects.insert(suspects.begin(), texts.begin(), texts.end());
}

void Files::add_output_tensors(const std::vector<std::string>& texts) {
  for (const std::string& text : texts) add_readings(outputs, "--output", text);
}

fs::path resolved(const fs::path& path) {
  std::error_code error;
  fs::path whole;
  for (const fs::path& part : fs::absolute(path, error)) {
    whole = fs::weakly_canonical(whole / part, error);
    if (error) return path;
  }
  return whole;
}

bool is_same_file(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  return fs::equivalent(a, b, ignored);
}

OutputGuard::OutputGuard(const Files& files) {
  // By where they lead, and then by size, so that thousands of pictures are not compared in pairs.
  std::map<fs::path, std::string> flag_of;
  std::multimap<uintmax_t, File> replaced;
  for (const File& output : where_they_will_lead(files.outputs)) {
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
  for (const File& input : where_they_will_lead(files.inputs)) check(replaced, input);
  for (const auto& [size, output] : replaced) require_dispensable(output, files);
  if (files.continues_checkpoint)
    std::erase_if(replaced, [](const auto& entry) { return entry.second.flag == "--checkpoint"; });
  if (!replaced.empty())
    detail::set_input_guard([=](const fs::path& path) { check(replaced, {"the input", path}); });
}

OutputGuard::~OutputGuard() { detail::set_input_guard(nullptr); }

}  // namespace tandem::bench
