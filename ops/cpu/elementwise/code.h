// A Program as the CPU runs it: routines on registers, each of which holds a tile of a value.
#pragma once

#include "tandem/ops/cpu/elementwise/threaded_code.h"
#include "tandem/ops/internal/program.h"

namespace tandem::cpu_backend {

inline constexpr int max_arity = 8;

struct Instruction {
  const Op* op;
  Routine routine;
  std::vector<int> operands;
  /// Its op as primitives, if threaded code can run those.
  detail::Program body;

  bool can_thread() const { return !body.steps.empty(); }
};

/// Instructions that run together. With no handlers, it is one routine.
struct Segment {
  int begin, end;
  std::vector<Handler> handlers;
};

/// The registers are the loaded inputs, then one for each instruction.
struct Code {
  /// A 16-bit step becomes: widen its operands, run the f32 routine, round the result.
  Code(const detail::Program& program, std::span<const Spec> input_specs);

  int inputs() const { return static_cast<int>(sources.size()); }
  std::vector<Kernel::Overwrite> safe_overwrites() const;

  std::vector<int> sources;            ///< For each input register, which of the call's it is.
  std::vector<int64_t> element_bytes;  ///< By register.
  /// By register: the one that the last instruction to read it writes.
  std::vector<int> last_readers;
  std::vector<Instruction> instructions;
  std::vector<Segment> segments;
  std::vector<int> outputs;

 private:
  static constexpr int unnamed = -1;  // A result inside a body has no register.

  // A primitive on registers. With a factor, it is `left + right * factor`.
  struct Link {
    const Op* op;
    int left, right, result = unnamed, factor = unnamed;
  };

  std::vector<Link> links_of(int begin, int end) const;
  int emit(const Op& op, std::vector<int> operands, DType input, DType output, bool may_thread);
  std::vector<Handler> threaded(int begin, int end, std::span<const Spec> input_specs) const;
};

}  // namespace tandem::cpu_backend
