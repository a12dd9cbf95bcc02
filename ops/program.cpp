#include "tandem/ops/internal/program.h"

#include <bit>

#include "tandem/ops/internal/fused_reduction.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/nests/nest.h"

namespace tandem {
namespace detail {

Program Program::identity(const Spec& value) { return {value, {{Kind::load, value.dtype()}}, {0}}; }

Program Program::of(const Op& op, std::span<const Spec> inputs, const Spec& output) {
  Program program{output};
  std::vector<int> operands(inputs.size());
  for (int i = 0; i < std::ssize(inputs); ++i) operands[i] = program.load(i, inputs[i].dtype());
  program.outputs = {program.apply(op, operands, output.dtype())};
  return program;
}

Program Program::of(const KernelRequest& request) {
  const auto* given = request.attrs.find<Program>();
  return given != nullptr ? *given : of(request.op, request.inputs, request.outputs[0]);
}

int Program::value_of(int input) const {
  const auto is_it = [&](const Step& own) { return own.kind == Kind::load && own.input == input; };
  return static_cast<int>(std::ranges::find_if(steps, is_it) - steps.begin());
}

int Program::load(int input, DType dtype) {
  const int value = value_of(input);
  if (value == std::ssize(steps)) steps.push_back({Kind::load, dtype, nullptr, {}, input});
  return value;
}

int Program::number(double value, DType dtype) {
  steps.push_back({.kind = Kind::number, .dtype = dtype, .number = value});
  return static_cast<int>(steps.size()) - 1;
}

int Program::apply(const Op& op, std::vector<int> operands, DType dtype) {
  steps.push_back({Kind::op, dtype, &op, std::move(operands)});
  return static_cast<int>(steps.size()) - 1;
}

std::vector<int> Program::loaded_inputs() const {
  std::vector<int> inputs;
  for (const Step& step : steps) {
    if (step.kind == Kind::load) inputs.push_back(step.input);
  }
  return inputs;
}

int64_t Program::op_count() const { return std::ranges::count(steps, Kind::op, &Step::kind); }

std::vector<int> Program::read_counts() const {
  std::vector<int> reads(steps.size());
  for (const int output : outputs) ++reads[output];
  for (size_t value = steps.size(); value-- > 0;) {
    for (const int operand : steps[value].operands) reads[operand] += reads[value] != 0 ? 1 : 0;
  }
  return reads;
}

Program Program::rewritten(bool (*expands)(const Op&)) const {
  const std::vector<int> reads = read_counts();
  Program result{layout};
  std::vector<int> values(steps.size());
  for (size_t value = 0; value < steps.size(); ++value) {
    if (reads[value] == 0) continue;
    Step step = steps[value];
    for (int& operand : step.operands) operand = values[operand];
    if (step.kind == Kind::op && expands != nullptr && expands(*step.op)) {
      const DType wide = compute_dtype(step.dtype);
      const int body = step.op->formula(result, step.operands, wide);
      values[value] = wide == step.dtype ? body : result.apply(ops::cast, {body}, step.dtype);
    } else {
      values[value] = static_cast<int>(result.steps.size());
      result.steps.push_back(std::move(step));
    }
  }
  for (const int output : outputs) result.outputs.push_back(values[output]);
  return result;
}

Key Program::key() const {
  std::vector<int64_t> words;
  for (const auto& [kind, dtype, op, operands, input, number] : steps) {
    words.insert(words.end(), {static_cast<int64_t>(kind), static_cast<int64_t>(dtype),
                               reinterpret_cast<intptr_t>(op), input,
                               std::bit_cast<int64_t>(number), std::ssize(operands)});
    words.insert(words.end(), operands.begin(), operands.end());
  }
  return Key(layout, words, outputs);
}

std::string Program::text(const char* first_input) const {
  std::vector<std::string> names;
  const auto list = [&](const std::vector<int>& values) {
    std::string listed;
    for (const int value : values) listed += (listed.empty() ? "" : ", ") + names[value];
    return listed;
  };
  std::string lines;
  int computed = 0;
  for (const Step& step : steps) {
    if (step.kind == Kind::op) {
      names.push_back(fmt::format("t{}", computed++));
      lines += fmt::format("\n    {} = {}({})", names.back(), step.op->name, list(step.operands));
    } else if (step.kind == Kind::number) {
      names.push_back(fmt::format("{}", step.number));
    } else {
      names.push_back(step.input == 0 ? first_input : fmt::format("in{}", step.input));
    }
  }
  return lines + "\n    yield " + list(outputs);
}

namespace {

void append_outputs(const Program& program, std::vector<Spec>& outputs) {
  for (const int value : program.outputs)
    outputs.push_back(program.layout.dense(program.steps[value].dtype, program.layout.shape()));
}

std::vector<Spec> fused_shape(const Signature& call) {
  if (const auto* procedure = call.attrs.find<nests::Procedure>()) return procedure->outputs;
  std::vector<Spec> outputs;
  if (const auto* reduction = call.attrs.find<FusedReduction>()) {
    outputs = reduction->result_specs(call.inputs);
    append_outputs(reduction->before, outputs);
    if (reduction->after) append_outputs(*reduction->after, outputs);
    return outputs;
  }
  const Program& program = *call.attrs.find<Program>();
  require_inputs(call, program);
  append_outputs(program, outputs);
  return outputs;
}

int64_t fused_flops(const Signature& call, const Spec& output) {
  if (const auto* procedure = call.attrs.find<nests::Procedure>()) return procedure->flops;
  if (const auto* reduction = call.attrs.find<FusedReduction>())
    return reduction->before.layout.numel() * (reduction->before.op_count() + 1);
  return output.numel() * call.attrs.find<Program>()->op_count();
}

}  // namespace

void require_inputs(const Signature& call, const Program& program, int first) {
  const Shape& shape = program.layout.shape();
  for (const int input : program.loaded_inputs()) {
    if (input >= std::ssize(call.inputs) ||
        (input >= first && broadcast_shapes(call.inputs[input].shape(), shape) != shape))
      fail("{}: input {} is missing, or does not broadcast to {}", call.op.name, input, shape);
  }
}

}  // namespace detail

constinit const Op ops::fused{.name = "fused",
                              .shape = detail::fused_shape,
                              .reads_slice = [](const Attrs&, size_t) { return true; },
                              .flops = detail::fused_flops,
                              .sample = {"vector vector program"}};

}  // namespace tandem
