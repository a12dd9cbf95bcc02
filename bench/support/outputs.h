// What a command will write, checked before it works, so that no file that is needed is lost.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tandem::bench {

struct File {
  std::string flag;            ///< Or what else a message calls it.
  std::filesystem::path path;  ///< Empty for none.
};

/// What a command reads and writes.
struct Files {
  std::vector<File> inputs = {}, outputs = {};
  bool overwrites = false;
  /// Inputs whose contents may make a run fail far from where they were read.
  std::vector<std::string> suspects = {};

  /// Whether an ONNX or a Darknet file that an output replaces is one that it makes again.
  bool remakes_onnx = false, remakes_darknet = false;
  bool resumes = false;
  /// Whether `--checkpoint` is the one that is resumed, and so meant to be read and then replaced.
  bool continues_checkpoint = false;
  std::filesystem::path data = {};  ///< The folder of `--data`.

  /// `model` counts only if it names a file.
  void add_model(const std::string& model, const std::string& weights,
                 const std::string& labels = "");
  void add_inputs(const std::vector<std::string>& paths);
  /// These two take NAME=FILE or FILE.
  void add_input_tensors(const std::vector<std::string>& texts);
  void add_output_tensors(const std::vector<std::string>& texts);
};

/// With links followed, also if the file, or a folder on the way, does not exist yet.
std::filesystem::path resolved(const std::filesystem::path& path);

bool is_same_file(const std::filesystem::path& a, const std::filesystem::path& b);

/// Throws a UsageError if an output is an input or another output, by any path, or would replace
/// weights with no `--overwrite`. While it lives, so does reading an output that an input leads to,
/// such as a shard.
class OutputGuard {
 public:
  explicit OutputGuard(const Files& files);
  ~OutputGuard();
  OutputGuard(const OutputGuard&) = delete;
  OutputGuard& operator=(const OutputGuard&) = delete;
};

}  // namespace tandem::bench
