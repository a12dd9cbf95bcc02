// Runs a document's plan as a module.
#include <fmt/ranges.h>

#include <atomic>

#include "tandem/models/io/internal/origin.h"
#include "tandem/models/onnx/internal/plan.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/context.h"

namespace tandem::onnx_format {
namespace {

constexpr int64_t newest_known_opset = 29;
constexpr size_t max_unrolled_steps = 200'000;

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

std::string some_of(const std::vector<std::string>& names) {
  const size_t shown = std::min<size_t>(names.size(), 20);
  const std::string listed = fmt::format("'{}'", fmt::join(std::span(names).first(shown), "', '"));
  return shown == names.size() ? listed
                               : fmt::format("{} and {} more", listed, names.size() - shown);
}

// A flag or a count that decides which steps run is worth a trace for each value. The steps can
// also be chosen as the graph runs, so it is no error if its value cannot be had.
Tensor specialized_if_setting(const Tensor& x) {
  try {
    return x.numel() == 1 && !is_float(x.dtype()) ? specialize(x) : x;
  } catch (const Error&) {
    return x;
  }
}

bool states_training(const Plan& plan, const Step& step) {
  if (step.node.op == "BatchNormalization")
    return Call{step.node, plan.opset, {}, {}, false, false}.flag("training_mode") ||
           step.outputs.size() > 1;
  if (step.node.op != "Dropout" || step.inputs.size() < 3) return false;
  const Tensor& is_on = plan.values[step.inputs[2]].stored;
  return !is_on.defined() ? step.inputs[2] != 0 : is_on.item<bool>();
}

// A copy that release 1.0 trained apart from its weight keeps what they came to differ by.
Tensor with_offset(const Tensor& tied, const Variable& weight, int64_t index) {
  const detail::Origin* origin = detail::origin_of(weight);
  if (origin == nullptr) return tied;
  const detail::TiedCopy& copy = origin->copies[index];
  if (!copy.has_offset.get() || !copy.offset) return tied;
  return cast(cast(tied, copy.offset->dtype()) + *copy.offset, tied.dtype());
}

class Program final : public detail::OnnxProgram {
 public:
  Program(std::string file, const Document& document) : file_(std::move(file)) {
    all_inputs = document.inputs;
    std::ranges::remove_copy_if(all_inputs, std::back_inserter(inputs), &OnnxValue::has_default);
    outputs = document.outputs;
    try {
      Plan linked = plan_ = link(document);
      mark_uses(linked);
      linked_values_ = std::move(linked.values);
      separate_weights(plan_, document);
      mark_uses(plan_);
      for (const Step& step : plan_.steps) is_training_file_ |= states_training(plan_, step);
    } catch (const Error& error) {
      fail("{}: {}", file_, error.what());
    }
    for (size_t id = 0; id < plan_.values.size(); ++id) {
      if (plan_.values[id].input >= 0) given_values_.push_back(id);
    }
  }

  /// Once only.
  std::vector<Variable> take_variables() {
    std::vector<Variable> variables;
    std::map<std::string, int> uses_of_names;
    for (Value& value : plan_.values) {
      if (!value.is_variable()) continue;
      while (const int earlier = uses_of_names[value.name]++)
        value.name += fmt::format("_{}", earlier);
      value.variable = std::ssize(variables);
      weights.push_back({value.name, value.role});
      variables.emplace_back(std::exchange(value.stored, {}).to(default_device()),
                             value.role != Role::statistic);
    }
    note_origins(plan_, std::exchange(linked_values_, {}), variables);
    return variables;
  }

  bool is_training_file() const { return is_training_file_; }

  std::vector<Tensor> run(std::span<const Tensor> given, std::span<const Variable> variables,
                          bool is_training) const override {
    if ((is_training || detail::is_recording()) && !has_trained_.exchange(true))
      warn_of_training(variables);
    Frame frame{TensorList(plan_.values.size()), variables, is_training};
    const Device device = take_inputs(given, frame);
    try {
      run_body(0, frame);
    } catch (const OutOfMemory& error) {
      throw OutOfMemory(fmt::format("{}: {}", file_, error.what()));
    } catch (const Error& error) {
      fail("{}: {}", file_, error.what());
    }
    std::vector<Tensor> results;
    results.reserve(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i)
      results.push_back(cast(read(plan_.results()[i], frame), outputs[i].dtype).to(device));
    return results;
  }

 private:
  struct Frame {
    TensorList computed;
    std::span<const Variable> variables;
    bool is_training;
    size_t traced_steps = 0;
  };

  class BodiesOfStep final : public Subgraphs {
   public:
    BodiesOfStep(const Program& program, const Step& step, Frame& frame)
        : program_(&program), step_(&step), frame_(&frame) {
      if (step.bodies.empty()) return;
      const Body& first = program.plan_.bodies[step.bodies[0]];
      declared = first.declared.get();
      is_read_on_host = first.is_read_on_host;
    }

    TensorList run(size_t index, TensorList arguments) const override {
      const Body& body = program_->plan_.bodies[step_->bodies[index]];
      if (is_tracing()) frame_->traced_steps += body.steps.size() + 1;
      if (frame_->traced_steps > program_->plan_.steps.size() + max_unrolled_steps) {
        fail("its loops unroll to over {} nodes in a trace; run the model eagerly",
             max_unrolled_steps);
      }
      for (size_t i = 0; i < arguments.size(); ++i) {
        if (body.arguments[i] != 0) frame_->computed[body.arguments[i]] = std::move(arguments[i]);
      }
      program_->run_body(step_->bodies[index], *frame_);
      TensorList results;
      for (const size_t id : body.results)
        results.push_back(std::exchange(frame_->computed[id], {}));
      return results;
    }

   private:
    const Program* program_;
    const Step* step_;
    Frame* frame_;
  };

  // Of whatever may not train as it did in the program that the file comes from.
  void warn_of_training(std::span<const Variable> variables) const {
    std::vector<std::string> shared;
    std::vector<std::string> copies;
    std::vector<std::string> fixed;
    std::vector<std::string> unsure;
    std::vector<std::string> unsure_scalars;
    for (const Value& value : plan_.values) {
      const bool changes = value.variable >= 0 &&
                           (value.role == Role::statistic || variables[value.variable].trainable());
      if (changes && value.may_be_merged) shared.push_back(value.name);
      if (changes && value.may_be_copy) copies.push_back(value.name);
      if (changes && value.may_be_either) unsure.push_back(value.name);
      if (!value.is_weight && value.may_be_either) unsure_scalars.push_back(value.name);
      if (value.is_weight && value.role != Role::statistic && value.is_read_on_host &&
          value.reaches_result)
        fixed.push_back(value.name);
    }
    const auto report = [&](const std::vector<std::string>& names, std::string_view what) {
      if (!names.empty()) warn(fmt::format("{}: the weights {} {}", file_, some_of(names), what));
    };
    report(
        shared,
        "are each shared by several nodes, for which they train as one. If they are not meant to "
        "be tied, the exporter merged them for being equal; export with optimize=False");
    report(copies,
           "are copies, which train apart. If they come from a layer that is called twice, export "
           "with do_constant_folding=False");
    report(unsure,
           "train, but may be buffers, which the file does not mark; freeze any that are, or "
           "export with dynamo=True");
    report(unsure_scalars,
           "are 0-d and do not train; if they are parameters, export with dynamo=True");
    report(fixed, "decide a shape, so they do not train");
    report(plan_.dropped_weights,
           "were folded away or left out by the exporter, so they do not train; export with "
           "optimize=False");
    report(plan_.folded_weights,
           "were folded into other values by the exporter, so they train wrongly or not at all; "
           "export with optimize=False");
  }

  // Gives the device for the results.
  Device take_inputs(std::span<const Tensor> given, Frame& frame) const {
    const bool has_all = given.size() == all_inputs.size();
    if (!has_all && given.size() != inputs.size()) {
      const size_t defaults = all_inputs.size() - inputs.size();
      fail("{}: takes {} input(s){}, not {}", file_, inputs.size(),
           defaults == 0 ? ""
                         : fmt::format(", or {} with those that have a default", all_inputs.size()),
           given.size());
    }
    TensorList all;
    std::optional<Device> device;
    for (size_t next = 0; const OnnxValue& input : all_inputs) {
      const Tensor& x = all.emplace_back(has_all || !input.has_default ? given[next++] : Tensor());
      if (!x.defined() && input.has_default) continue;
      if (!x.defined())
        fail("{}: the input '{}' is undefined, and has no default", file_, input.name);
      if (!fits(input, x.spec()))
        fail("{}: the input '{}' is {}, but got {}", file_, input.name, declaration_of(input),
             x.spec());
      if (!device || device->is_cpu()) device = x.device();
    }
    for (const size_t id : given_values_) {
      const Value& value = plan_.values[id];
      const Tensor& x = all[value.input];
      if (!x.defined()) continue;
      frame.computed[id] = value.is_read_on_host ? specialize(x)
                           : value.decides_steps ? specialized_if_setting(x)
                                                 : x;
    }
    return device.value_or(default_device());
  }

  Tensor read(size_t id, const Frame& frame) const {
    const Value& value = plan_.values[id];
    if (frame.computed[id].defined()) return frame.computed[id];
    return value.variable >= 0 ? frame.variables[value.variable].value() : value.stored;
  }

  Source source_of(size_t id, const Frame& frame) const {
    const Value& value = plan_.values[id];
    if (frame.computed[id].defined()) return {};
    return {value.variable >= 0 ? &frame.variables[value.variable] : nullptr,
            value.stored.defined()};
  }

  void run_body(size_t body, Frame& frame) const {
    for (const size_t index : plan_.bodies[body].steps) {
      const Step& step = plan_.steps[index];
      try {
        run_step(step, frame);
      } catch (const OutOfMemory&) {
        throw;
      } catch (const Error& error) {
        fail("in the {} node '{}': {}", step.node.op, step.node.name, error.what());
      }
      // A value from outside stays, as this body may run again.
      for (const size_t id : step.inputs) {
        const Value& value = plan_.values[id];
        if (std::cmp_equal(value.last_step, index) && value.body == body) frame.computed[id] = {};
      }
    }
  }

  // Constants and shapes stay on the host until they meet a tensor that is not.
  void run_step(const Step& step, Frame& frame) const {
    TensorList operands;
    PoolVector<Source> sources;
    Device device = cpu();
    for (const size_t id : step.inputs) {
      const Tensor& operand = operands.emplace_back(read(id, frame));
      if (operand.defined() && device.is_cpu()) device = operand.device();
      sources.push_back(source_of(id, frame));
    }
    for (size_t i = 0; i < std::min(operands.size(), step.op->first_host_input); ++i) {
      if (operands[i].defined() && operands[i].rank() > 0) operands[i] = operands[i].to(device);
    }
    const DeviceScope beside(device);
    std::optional<NameScope> scope;
    if (detail::wants_names()) scope.emplace(step.node.name);
    const BodiesOfStep bodies(*this, step, frame);
    Outputs made = step.op->run(
        {step.node, plan_.opset, operands, sources, frame.is_training, is_training_file_, &bodies});
    if (step.tied_copy >= 0) {
      const Variable& weight = frame.variables[plan_.values[step.inputs[0]].variable];
      made[0] = with_offset(made[0], weight, step.tied_copy);
    }
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      if (step.outputs[i] == 0 || plan_.values[step.outputs[i]].last_step < 0) continue;
      if (i >= made.size() || !made[i].defined()) fail("it has no output {}", i);
      frame.computed[step.outputs[i]] = std::move(made[i]);
    }
  }

  std::string file_;
  Plan plan_;
  std::vector<Value> linked_values_;  // Until the Variables are taken.
  std::vector<size_t> given_values_;  // Those that an input gives, or may.
  bool is_training_file_ = false;
  mutable std::atomic<bool> has_trained_ = false;
};

}  // namespace
}  // namespace tandem::onnx_format

tandem::OnnxModel tandem::load_onnx(const std::filesystem::path& path) {
  using namespace onnx_format;
  const NoGrad no_grad;
  std::shared_ptr<Program> program;
  {
    const Document document = read_document(path);
    program = std::make_shared<Program>(path.string(), document);
    if (document.opset > newest_known_opset) {
      warn(fmt::format(
          "{}: has opset {}, which Tandem does not know; its operators are read as in {}",
          path.string(), document.opset, newest_known_opset));
    }
  }
  OnnxModel model(program, program->take_variables());
  model.train(program->is_training_file());
  return model;
}
