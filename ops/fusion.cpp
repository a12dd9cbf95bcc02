#include "tandem/ops/internal/fusion.h"

#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/internal/rules.h"

namespace tandem::detail {
namespace {

// Appends the steps of `tail` to `head`, whose output stands for the tail's value `replaced`.
Program joined(Program head, const Program& tail, int replaced, std::span<const Spec> inputs) {
  std::vector<int> values;
  for (Program::Step step : tail.steps) {
    for (int& operand : step.operands) operand = values[operand];
    if (std::ssize(values) == replaced) {
      values.push_back(head.outputs[0]);
    } else if (step.kind == Program::Kind::load) {
      values.push_back(head.load(step.input, inputs[step.input].dtype()));
    } else if (step.kind == Program::Kind::number) {
      values.push_back(head.number(step.number, step.dtype));
    } else {
      values.push_back(head.apply(*step.op, step.operands, step.dtype));
    }
  }
  head.outputs = {values[tail.outputs[0]]};
  return head.rewritten();
}

void convert_output(Program& program, DType dtype) {
  if (program.steps[program.outputs[0]].dtype != dtype)
    program.outputs = {program.apply(ops::cast, program.outputs, dtype)};
}

}  // namespace

Fusion Fusion::of(const Attrs& attrs, size_t inputs) {
  return attrs.payload ? *attrs.find<Fusion>() : Fusion{inputs > 2};
}

std::vector<Spec> Fusion::Reduction::input_specs(const Spec& output,
                                                 std::span<const Spec> inputs) const {
  std::vector<Spec> specs{output};
  std::ranges::copy(inputs.subspan(first_input), std::back_inserter(specs));
  return specs;
}

Key Fusion::key() const {
  return Key(has_bias, prologue ? prologue->key() : Key(), epilogue ? epilogue->key() : Key(),
             reduction ? Key(reinterpret_cast<intptr_t>(reduction->op), reduction->attrs.key(),
                             reduction->first_input)
                       : Key());
}

std::string Fusion::text() const {
  return (prologue ? "\n  prologue" + prologue->text() : "") +
         (epilogue ? "\n  epilogue" + epilogue->text("product") : "") +
         (reduction ? std::string("\n  reduction ") + reduction->op->name : "");
}

void check_fusion(const Signature& call, const Spec& output) {
  const Fusion fusion = Fusion::of(call.attrs, call.inputs.size());
  if (fusion.prologue) require_inputs(call, *fusion.prologue);
  if (fusion.epilogue) require_inputs(call, *fusion.epilogue, 1);
  if (!fusion.has_bias) return;
  const int axis = resolve_axis(call.op.name, call.op.traits.channel_axis.value_or(0), output);
  if (const Spec wanted(output.dtype(), {output.shape()[axis]}, output.device());
      call.inputs[2] != wanted) {
    fail("{}: the bias is {}, but the output is {}; pass {}, one value per output channel",
         call.op.name, call.inputs[2], output, wanted);
  }
}

std::vector<Spec> fused_outputs(const Signature& call, const Spec& output) {
  check_fusion(call, output);
  const auto* fusion = call.attrs.find<Fusion>();
  if (fusion == nullptr || !fusion->reduction) return {output};
  const Fusion::Reduction& last = *fusion->reduction;
  std::vector<Spec> outputs =
      last.op->shape({*last.op, last.input_specs(output, call.inputs), last.attrs});
  outputs.insert(outputs.begin(), output);
  return outputs;
}

bool is_per_channel(const Spec& operand, const Spec& value, int axis) {
  const int own_axis = resolve_axis("fusion", axis, value) - (value.rank() - operand.rank());
  return own_axis >= 0 && operand.numel() != 0 && operand.shape()[own_axis] == operand.numel() &&
         operand.numel() == value.shape()[own_axis + value.rank() - operand.rank()];
}

StepMatcher::StepMatcher(Program program, std::vector<Spec> inputs, int channel_axis)
    : program_(std::move(program)),
      inputs_(std::move(inputs)),
      channel_axis_(channel_axis),
      value_(program_.value_of(0)) {}

StepMatcher::StepMatcher(const KernelRequest& request)
    : StepMatcher(Program::identity(request.outputs[0]),
                  {request.inputs.begin(), request.inputs.end()},
                  request.op.traits.channel_axis.value_or(0)) {
  const Spec& output = inputs_[0] = request.outputs[0];
  const Fusion fusion = Fusion::of(request.attrs, inputs_.size());
  // A 16-bit epilogue keeps its dtype, though an f32 kernel may run it.
  const DType dtype = (fusion.epilogue ? fusion.epilogue->layout : output).dtype();
  program_.steps[0].dtype = dtype;
  if (fusion.has_bias) {
    Shape shape = Shape::filled(output.rank(), 1);
    shape[resolve_axis("bias", channel_axis_, output)] = inputs_[2].numel();
    inputs_[2] = Spec(output.dtype(), shape, output.device());
    program_.outputs = {program_.apply(ops::add, {0, program_.load(2, output.dtype())}, dtype)};
  }
  if (fusion.epilogue)
    program_ = joined(program_, *fusion.epilogue, fusion.epilogue->value_of(0), inputs_);
}

bool StepMatcher::suits(const Program::Step& operand, Operand kind) const {
  if (operand.kind != Program::Kind::load || operand.input == 0) return false;
  const Spec& spec = inputs_[operand.input];
  if (kind == Operand::like_output) return spec == inputs_[0];
  return spec.dtype() == inputs_[0].dtype() &&
         (kind == Operand::number ? memory_extent(spec) == 1
                                  : is_per_channel(spec, inputs_[0], channel_axis_) &&
                                        memory_extent(spec) == spec.numel());
}

bool StepMatcher::take(const Op& op, Operand kind, std::initializer_list<int*> inputs) {
  const auto next = std::ranges::find_if(program_.steps, [&](const Program::Step& step) {
    return std::ranges::count(step.operands, value_) != 0;
  });
  if (next == program_.steps.end() || next->op != &op || program_.read_counts()[value_] != 1 ||
      next->dtype != program_.steps[value_].dtype)
    return false;
  std::vector<int> operands = next->operands;
  if ((&op == &ops::add || &op == &ops::multiply) && operands[1] == value_)
    std::swap(operands[0], operands[1]);
  const auto others = std::span(operands).subspan(1);
  if (operands[0] != value_ ||
      !std::ranges::all_of(others, [&](int other) { return suits(program_.steps[other], kind); }))
    return false;
  for (size_t i = 0; i < others.size(); ++i) *inputs.begin()[i] = program_.steps[others[i]].input;
  value_ = static_cast<int>(next - program_.steps.begin());
  return true;
}

std::optional<Program> StepMatcher::rest() const {
  if (value_ == program_.outputs[0]) return std::nullopt;
  Program head = Program::identity(inputs_[0]);
  convert_output(head, program_.steps[value_].dtype);
  Program rest = joined(head, program_, value_, inputs_);
  convert_output(rest, inputs_[0].dtype());
  return rest;
}

bool StepMatcher::is_read_once(int input) const {
  return program_.read_counts()[program_.value_of(input)] == 1;
}

}  // namespace tandem::detail
