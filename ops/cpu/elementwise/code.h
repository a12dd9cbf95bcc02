// A Program as the CPU interprets it: routines on registers, each of which holds a tile of a value.
#pragma once

#include "tandem/ops/internal/program.h"

namespace tandem::cpu_backend {

struct Instruction {
  Routine routine;  ///< If it is null, the result is `bits` in every element.
  std::vector<int> operands;
  uint64_t bits = 0;
};

/// The registers are the loaded inputs, then one for each instruction.
struct Code {
  /// A 16-bit step becomes: widen its operands, run the f32 routine, round the result.
  Code(const detail::Program& program, std::span<const Spec> input_specs);

  int inputs() const { return static_cast<int>(sources.size()); }
  std::vector<Kernel::Overwrite> safe_overwrites() const;
  /// On `count` elements of each register.
  void run(const void* const* registers, int64_t count) const;

  std::vector<int> sources;            ///< For each input register, which of the call's it is.
  std::vector<int64_t> element_bytes;  ///< By register.
  /// By register: the one that the last instruction to read it writes.
  std::vector<int> last_readers;
  std::vector<Instruction> instructions;
  std::vector<int> outputs;

 private:
  int emit(Instruction instruction, DType output);
};

}  // namespace tandem::cpu_backend
