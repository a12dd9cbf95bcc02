// A fused program as the CPU runs it: routines on registers, each of which holds a tile of a value.
#pragma once

#include "tandem/ops/cpu/stages.h"
#include "tandem/ops/internal/fused.h"

namespace tandem::cpu_backend {

inline constexpr int max_arity = 8;

struct Instruction {
  const Op* op;
  Routine routine;
  int arity;
  std::array<int, max_arity> operands;
  bool has_stages;
};

/// Instructions that run together. With no stages, it is one routine.
struct Segment {
  int begin, end;
  std::vector<Stage> stages;
};

/// The registers are the inputs, then one for each instruction.
struct Code {
  /// A 16-bit step becomes: widen its operands, run the f32 routine, round the result.
  Code(const Program& program, std::span<const Spec> input_specs);

  /// For each register, the one that the last instruction to read it writes.
  std::vector<int> last_readers() const;
  std::vector<Kernel::Overwrite> safe_overwrites() const;

  int inputs;
  std::vector<int64_t> element_bytes;  ///< By register.
  std::vector<Instruction> instructions;
  std::vector<Segment> segments;
  std::vector<int> outputs;

 private:
  int emit(const Op& op, const std::vector<int>& operands, DType input, DType output);
  std::vector<Stage> stages_of(int begin, int end, std::span<const Spec> input_specs) const;
};

}  // namespace tandem::cpu_backend
