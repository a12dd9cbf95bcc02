#include "tandem/ops/cpu/tile_code.h"

#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/internal/fused.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::cpu_backend {

Code::Code(const Program& program, std::span<const Spec> input_specs) : inputs(program.inputs) {
  std::vector<DType> dtypes;
  std::vector<int> registers;
  for (const Spec& input : input_specs) {
    registers.push_back(static_cast<int>(dtypes.size()));
    dtypes.push_back(input.dtype());
    element_bytes.push_back(size_of(input.dtype()));
  }
  const auto convert = [&](int source, DType from, DType to) {
    return from == to ? source : emit(ops::cast, {source}, from, to);
  };
  for (const Program::Step& step : program.steps) {
    const bool is_conversion = step.op->routine == ops::cast.routine;
    const auto working = [&](DType dtype) { return is_conversion ? dtype : compute_dtype(dtype); };
    std::vector<int> operands;
    operands.reserve(step.operands.size());
    for (const int value : step.operands) {
      operands.push_back(convert(registers[value], dtypes[value], working(dtypes[value])));
    }
    const int result =
        emit(*step.op, operands, working(dtypes[step.operands.back()]), working(step.dtype));
    registers.push_back(convert(result, working(step.dtype), step.dtype));
    dtypes.push_back(step.dtype);
  }
  for (const int value : program.outputs) outputs.push_back(registers[value]);

  const auto count = static_cast<int>(instructions.size());
  for (int begin = 0, end = 1; begin < count; begin = end++) {
    while (instructions[begin].has_stages && end < count && instructions[end].has_stages) ++end;
    segments.push_back({begin, end, {}});
    if (end - begin > 1) segments.back().stages = stages_of(begin, end, input_specs);
  }
}

int Code::emit(const Op& op, const std::vector<int>& operands, DType input, DType output) {
  if (operands.size() > max_arity) {
    fail("{}: got {} inputs; an elementwise op takes at most {}", op.name, operands.size(),
         max_arity);
  }
  Instruction instruction{&op,
                          find_routine(op, input, output),
                          static_cast<int>(operands.size()),
                          {},
                          input == f32 && op_stage(op, -1, false) != nullptr};
  std::ranges::copy(operands, instruction.operands.begin());
  instructions.push_back(instruction);
  element_bytes.push_back(size_of(output));
  return static_cast<int>(element_bytes.size()) - 1;
}

// A value is stored unless its only read is by the next stage.
std::vector<Stage> Code::stages_of(int begin, int end, std::span<const Spec> input_specs) const {
  std::vector<int> reads(element_bytes.size());
  for (const Instruction& instruction : instructions) {
    for (int i = 0; i < instruction.arity; ++i) ++reads[instruction.operands[i]];
  }
  for (const int output : outputs) ++reads[output];
  std::vector<Stage> stages;
  for (int index = begin; index < end; ++index) {
    const Instruction& instruction = instructions[index];
    const int previous = inputs + index - 1;
    Stage stage{};
    int carried = -1;
    for (int i = 0; i < instruction.arity; ++i) {
      const int r = stage.operands[i] = instruction.operands[i];

      if (index > begin && r == previous) carried = i;
    }
    if (index > begin && reads[previous] > (carried < 0 ? 0 : 1))
      stages.push_back({store_stage(false), {previous}});
    bool takes_numbers = true;
    for (int i = 0; i < instruction.arity; ++i) {
      const int r = instruction.operands[i];
      takes_numbers &=
          i == std::max(carried, 0) || (r < inputs && memory_extent(input_specs[r]) == 1);
    }
    stage.function = op_stage(*instruction.op, carried, takes_numbers);
    stages.push_back(stage);
  }
  stages.push_back({store_stage(true), {inputs + end - 1}});
  return stages;
}

std::vector<int> Code::last_readers() const {
  std::vector<int> last(element_bytes.size(), 0);
  int writes = inputs;
  for (const Instruction& instruction : instructions) {
    for (int i = 0; i < instruction.arity; ++i) last[instruction.operands[i]] = writes;
    ++writes;
  }
  return last;
}

std::vector<Kernel::Overwrite> Code::safe_overwrites() const {
  const std::vector<int> last = last_readers();
  std::vector<Kernel::Overwrite> pairs;
  for (int output = 0; output < std::ssize(outputs); ++output) {
    for (int input = 0; input < inputs; ++input) {
      if (last[input] <= outputs[output]) pairs.push_back({output, input});
    }
  }
  return pairs;
}

}  // namespace tandem::cpu_backend
