// Links a document's nodes by number, and runs them.
#include <fmt/ranges.h>

#include <unordered_map>

#include "tandem/models/onnx/internal/operator.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::onnx_format {
namespace {

constexpr int64_t newest_opset = 23;

std::string declaration_of(const OnnxValue& value) {
  std::vector<std::string> sizes;
  for (const OnnxDim& dim : value.shape.value_or(std::vector{OnnxDim{{}, "..."}}))
    sizes.push_back(dim.size ? std::to_string(*dim.size) : dim.name.empty() ? "?" : dim.name);
  return fmt::format("{}[{}]", value.dtype, fmt::join(sizes, ","));
}

bool fits(const OnnxValue& declared, const Spec& given) {
  if (given.dtype() != declared.dtype) return false;
  return !declared.shape ||
         std::ranges::equal(*declared.shape, given.shape(), [](const OnnxDim& dim, int64_t size) {
           return dim.size.value_or(size) == size;
         });
}

class Program final : public detail::OnnxProgram {
 public:
  Program(std::string file, Document document) : file_(std::move(file)), opset_(document.opset) {
    inputs = std::move(document.inputs);
    outputs = std::move(document.outputs);
    for (const OnnxValue& input : inputs) {
      if (define(input.name) == 0) fail("{}: is damaged: an input has no name", file_);
    }
    for (const auto& [name, tensor] : document.initializers) {
      if (!name.empty()) values_[define(name)].stored = tensor;
    }
    for (Node& node : document.nodes) add(std::move(node), document.unsupported);
    if (!document.unsupported.empty()) {
      fail("{}: uses what Tandem does not support: {}", file_,
           fmt::format("{}", fmt::join(document.unsupported, ", ")));
    }
    for (const OnnxValue& output : outputs) {
      if (results_.emplace_back(find(output.name)) == 0)
        fail("{}: is damaged: an output has no name", file_);
    }
    try {
      mark_uses();
    } catch (const Error& error) {
      fail("{}: is damaged: {}", file_, error.what());
    }
  }

  /// Once only.
  std::vector<Variable> take_variables() {
    std::vector<Variable> variables;
    for (Value& value : values_) {
      if (!value.is_initializer || !is_float(value.stored.dtype()) || value.stored.rank() == 0 ||
          value.is_read_on_host || value.last_step < 0)
        continue;
      value.variable = std::ssize(variables);
      weights.push_back({value.name, value.role});
      variables.emplace_back(std::exchange(value.stored, {}).to(default_device()),
                             value.role != Weight::Role::statistic);
    }
    return variables;
  }

  bool is_training_file() const { return is_training_file_; }

  std::vector<Tensor> run(std::span<const Tensor> given, std::span<const Variable> variables,
                          bool is_training) const override {
    if (given.size() != inputs.size())
      fail("{}: takes {} input(s), not {}", file_, inputs.size(), given.size());
    Frame frame{TensorList(values_.size()), variables, is_training};
    Device device = given.empty() ? default_device() : given[0].device();
    for (size_t i = 0; i < given.size(); ++i) {
      if (!fits(inputs[i], given[i].spec())) {
        fail("{}: the input '{}' is {}, but got {}", file_, inputs[i].name,
             declaration_of(inputs[i]), given[i].spec());
      }
      frame.computed[i + 1] = values_[i + 1].is_read_on_host ? specialize(given[i]) : given[i];
      if (device.is_cpu()) device = given[i].device();
    }
    for (int64_t index = 0; index < std::ssize(steps_); ++index) {
      try {
        run_step(index, frame);
      } catch (const OutOfMemory& error) {
        throw OutOfMemory(fmt::format("{}: {}", file_, error.what()));
      } catch (const Error& error) {
        const Node& node = steps_[index].node;
        fail("{}: in the {} node '{}': {}", file_, node.op, node.name, error.what());
      }
    }
    std::vector<Tensor> results;
    results.reserve(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i)
      results.push_back(cast(read(results_[i], frame), outputs[i].dtype).to(device));
    return results;
  }

 private:
  struct Value {
    std::string name;
    Tensor stored = {};  // An initializer's or a Constant's, unless it has become a Variable.
    bool is_initializer = false;
    bool is_read_on_host = false;
    Weight::Role role = Weight::Role::parameter;
    int64_t variable = -1;
    int64_t last_step = -1;
  };

  struct Step {
    Node node;
    const Operator* op;
    std::vector<size_t> inputs = {}, outputs = {};
  };

  struct Frame {
    TensorList computed;
    std::span<const Variable> variables;
    bool is_training;
  };

  size_t define(const std::string& name) {
    if (name.empty()) return 0;
    if (!numbers_.emplace(name, values_.size()).second)
      fail("{}: is damaged: it defines '{}' twice", file_, name);
    values_.push_back({name});
    return values_.size() - 1;
  }

  size_t find(const std::string& name) const {
    if (name.empty()) return 0;
    if (!numbers_.contains(name))
      fail("{}: is damaged: it uses '{}' before defining it", file_, name);
    return numbers_.at(name);
  }

  void add(Node node, std::set<std::string>& unsupported) {
    const Operator* op = find_operator(node, opset_, unsupported);
    if (!unsupported.empty()) return;
    Step step{std::move(node), op};
    for (const std::string& name : step.node.inputs) step.inputs.push_back(find(name));
    for (const std::string& name : step.node.outputs) step.outputs.push_back(define(name));
    steps_.push_back(std::move(step));
  }

  void mark_uses() {
    for (Value& value : values_) value.is_initializer = value.stored.defined();
    std::erase_if(steps_, [&](const Step& step) { return settle_early(step); });
    for (const size_t result : results_) values_[result].last_step = std::ssize(steps_);
    for (int64_t index = std::ssize(steps_) - 1; index >= 0; --index) {
      const Step& step = steps_[index];
      const bool feeds_host =
          step.node.op != "Shape" && step.node.op != "Size" &&
          std::ranges::any_of(step.outputs, [&](size_t id) { return values_[id].is_read_on_host; });
      for (size_t i = 0; i < step.inputs.size(); ++i) {
        if (step.inputs[i] == 0) continue;
        Value& input = values_[step.inputs[i]];
        input.last_step = std::max(input.last_step, index);
        // CastLike reads only the dtype of its second input.
        input.is_read_on_host |= (feeds_host && (step.node.op != "CastLike" || i == 0)) ||
                                 i >= step.op->first_host_input;
        if (step.node.op == "BatchNormalization" && i > 0)
          input.role = i < 3 ? Weight::Role::norm_parameter : Weight::Role::statistic;
      }
      is_training_file_ |= states_training(step);
    }
  }

  // PyTorch stores weights that happen to be equal once, and copies them with Identity nodes. They
  // must train apart.
  bool settle_early(const Step& step) {
    if (step.outputs.size() != 1 || step.outputs[0] == 0) return false;
    Value& output = values_[step.outputs[0]];
    if (step.node.op == "Constant") {
      const DeviceScope on_host(cpu());
      output.stored = step.op->run({step.node, opset_, {}, {}, false, false})[0];
    } else if (step.node.op == "Identity" && step.inputs.size() == 1) {
      output.stored = values_[step.inputs[0]].stored;
      output.is_initializer = values_[step.inputs[0]].is_initializer;
    }
    return output.stored.defined();
  }

  bool states_training(const Step& step) const {
    if (step.node.op == "BatchNormalization")
      return Call{step.node, opset_, {}, {}, false, false}.flag("training_mode") ||
             step.outputs.size() > 1;
    if (step.node.op != "Dropout" || step.inputs.size() < 3) return false;
    const Tensor& is_on = values_[step.inputs[2]].stored;
    return !is_on.defined() ? step.inputs[2] != 0 : is_on.item<bool>();
  }

  Tensor read(size_t id, const Frame& frame) const {
    const Value& value = values_[id];
    if (value.variable >= 0) return frame.variables[value.variable];
    return value.stored.defined() ? value.stored : frame.computed[id];
  }

  // Constants and shapes stay on the host until they meet a tensor that is not.
  void run_step(int64_t index, Frame& frame) const {
    const Step& step = steps_[index];
    TensorList operands;
    PoolVector<const Variable*> sources;
    Device device = cpu();
    for (const size_t id : step.inputs) {
      const Tensor& operand = operands.emplace_back(read(id, frame));
      if (operand.defined() && device.is_cpu()) device = operand.device();
      sources.push_back(values_[id].variable >= 0 ? &frame.variables[values_[id].variable]
                                                  : nullptr);
    }
    for (size_t i = 0; i < std::min(operands.size(), step.op->first_host_input); ++i) {
      if (operands[i].defined() && operands[i].rank() > 0) operands[i] = operands[i].to(device);
    }
    const DeviceScope beside(device);
    std::optional<NameScope> scope;
    if (detail::wants_names()) scope.emplace(step.node.name);
    Outputs made =
        step.op->run({step.node, opset_, operands, sources, frame.is_training, is_training_file_});
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      if (step.outputs[i] == 0 || values_[step.outputs[i]].last_step < 0) continue;
      if (i >= made.size()) fail("it has no output {}", i);
      frame.computed[step.outputs[i]] = std::move(made[i]);
    }
    for (const size_t id : step.inputs) {
      if (values_[id].last_step == index) frame.computed[id] = {};
    }
  }

  std::string file_;
  int64_t opset_;
  bool is_training_file_ = false;
  std::vector<Value> values_{1};  // The first stands for whatever is left out. The inputs follow.
  std::unordered_map<std::string, size_t> numbers_;
  std::vector<Step> steps_;
  std::vector<size_t> results_;
};

}  // namespace
}  // namespace tandem::onnx_format

tandem::OnnxModel tandem::load_onnx(const std::filesystem::path& path) {
  using namespace onnx_format;
  const NoGrad no_grad;
  Document document = read_document(path);
  if (document.opset > newest_opset) {
    document.unsupported.insert(
        fmt::format("opset {} (export it in {} or older)", document.opset, newest_opset));
  }
  const auto program = std::make_shared<Program>(path.string(), std::move(document));
  OnnxModel model(program, program->take_variables());
  model.train(program->is_training_file());
  return model;
}
