// An ONNX file as an ordinary module. Link tandem::onnx; docs/onnx.md is the manual.
#pragma once

#include <filesystem>
#include <map>
#include <memory>

#include "tandem/models/nn/module.h"

namespace tandem {

struct OnnxDim {
  std::optional<int64_t> size;
  std::string name;  ///< Of a symbolic size. It may have neither.
};

/// An input or an output, as the file declares it.
struct OnnxValue {
  std::string name;
  DType dtype;
  std::optional<std::vector<OnnxDim>> shape;
  bool has_default = false;  ///< Whether an initializer stands in when this input is not given.
};

namespace detail {

class OnnxProgram {
 public:
  virtual ~OnnxProgram() = default;
  virtual std::vector<Tensor> run(std::span<const Tensor> inputs,
                                  std::span<const Variable> variables, bool is_training) const = 0;

  struct Weight {
    std::string name;
    enum class Role : uint8_t { parameter, norm_parameter, statistic } role;
  };

  std::vector<OnnxValue> inputs, all_inputs, outputs;
  std::vector<Weight> weights;  ///< One for each Variable.
};

}  // namespace detail

/// Calls public ops, so it runs in every mode and can be trained. Its Variables are the file's
/// float initializers, under their names, but for those that decide a shape, and for 0-d ones
/// that the file does not call parameters.
class OnnxModel : public nn::Module<OnnxModel> {
 public:
  OnnxModel(std::shared_ptr<const detail::OnnxProgram> program, std::vector<Variable> variables)
      : program_(std::move(program)), variables_(std::move(variables)) {}

  /// Those that must be given.
  const std::vector<OnnxValue>& inputs() const { return program_->inputs; }
  /// With those that have a default.
  const std::vector<OnnxValue>& all_inputs() const { return program_->all_inputs; }
  const std::vector<OnnxValue>& outputs() const { return program_->outputs; }

  /// Takes `inputs()` or `all_inputs()`, and gives every output, all in the file's order. An
  /// undefined tensor stands for an input's default.
  std::vector<Tensor> forward(const std::vector<Tensor>& inputs) const {
    return program_->run(inputs, variables_, is_training());
  }

  /// The first output, of a model with one input.
  Tensor forward(const Tensor& input) const { return forward(std::vector{input})[0]; }

  using ByName = std::map<std::string, Tensor>;

  /// An input with a default may be left out.
  ByName forward(const ByName& named) const;

  void members(nn::Members& m) {
    using enum detail::OnnxProgram::Weight::Role;
    for (size_t i = 0; i < variables_.size(); ++i) {
      const auto& [name, role] = program_->weights[i];
      if (role == parameter) m(name, variables_[i]);
      if (role == norm_parameter) m.precise(name, variables_[i]);
      if (role == statistic) m.buffer(name, variables_[i]);
    }
  }

 private:
  std::shared_ptr<const detail::OnnxProgram> program_;
  std::vector<Variable> variables_;
};

/// The model is in evaluation mode, unless the file was exported for training. Throws if anything
/// in the file is unsupported, and lists all of it.
OnnxModel load_onnx(const std::filesystem::path& path);

}  // namespace tandem
