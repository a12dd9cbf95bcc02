#include "tandem/ops/cpu/elementwise/code.h"

#include "tandem/ops/cpu/kernels.h"

namespace tandem::cpu_backend {

using detail::Program;

Code::Code(const Program& program, std::span<const Spec> input_specs)
    : sources(program.loaded_inputs()), last_readers(sources.size()) {
  for (const int input : sources) element_bytes.push_back(size_of(input_specs[input].dtype()));
  const auto convert = [&](int source, DType from, DType to) {
    return from == to ? source : emit({conversion(from, to), {source}}, to);
  };
  std::vector<int> registers;
  int loads = 0;
  for (const Program::Step& step : program.steps) {
    if (step.kind == Program::Kind::load) {
      registers.push_back(loads++);
      continue;
    }
    if (step.kind == Program::Kind::number) {
      registers.push_back(emit({nullptr, {}, bits_of(step.number, step.dtype)}, step.dtype));
      continue;
    }
    if (step.operands.size() > detail::max_arity) {
      fail("{}: got {} inputs; an elementwise op takes at most {}", step.op->name,
           step.operands.size(), detail::max_arity);
    }
    const bool converts = step.op == &ops::cast || step.op == &ops::copy;
    const auto working = [&](DType own) { return converts ? own : compute_dtype(own); };
    std::vector<int> operands;
    DType dtype = step.dtype;
    for (const int value : step.operands) {
      dtype = program.steps[value].dtype;
      operands.push_back(convert(registers[value], dtype, working(dtype)));
    }
    const DType output = working(step.dtype);
    const Routine routine = (converts ? conversion : step.op->routine)(working(dtype), output);
    registers.push_back(convert(emit({routine, operands}, output), output, step.dtype));
  }
  for (const int value : program.outputs) outputs.push_back(registers[value]);
}

int Code::emit(Instruction instruction, DType output) {
  const auto result = static_cast<int>(element_bytes.size());
  for (const int operand : instruction.operands) last_readers[operand] = result;
  last_readers.push_back(0);
  element_bytes.push_back(size_of(output));
  instructions.push_back(std::move(instruction));
  return result;
}

std::vector<Kernel::Overwrite> Code::safe_overwrites() const {
  std::vector<Kernel::Overwrite> pairs;
  for (int output = 0; output < std::ssize(outputs); ++output) {
    for (int r = 0; r < inputs(); ++r) {
      if (last_readers[r] <= outputs[output]) pairs.push_back({output, sources[r]});
    }
  }
  return pairs;
}

void Code::run(const void* const* registers, int64_t count) const {
  for (int r = inputs(); const Instruction& instruction : instructions) {
    void* const result = const_cast<void*>(registers[r]);
    if (instruction.routine == nullptr) {
      visit_bits(element_bytes[r], [&]<class T>() {
        std::fill_n(static_cast<T*>(result), count, static_cast<T>(instruction.bits));
      });
    } else {
      std::array<const void*, detail::max_arity> operands;
      for (size_t i = 0; i < instruction.operands.size(); ++i)
        operands[i] = registers[instruction.operands[i]];
      instruction.routine(operands.data(), result, count);
    }
    ++r;
  }
}

}  // namespace tandem::cpu_backend
