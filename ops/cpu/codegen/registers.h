// The allocation of vector registers.
#pragma once

#include "tandem/ops/cpu/codegen/function.h"

namespace tandem::codegen {

/// The 16th is the encoder's own.
inline constexpr int vector_registers = 15;

struct Location {
  enum class Kind : uint8_t { nowhere, in_register, on_stack, among_constants };

  Kind kind = Kind::nowhere;
  int index = 0;  ///< A register's number, or else an offset in bytes.

  bool is_register() const { return kind == Kind::in_register; }
  friend auto operator<=>(Location, Location) = default;
};

/// An instruction with places for its values. Unless it is a move, or a loop's begin or end, which
/// has the flag as its operand, its result is in a register. So is its first operand, but for
/// `widen_piece`.
struct Located {
  Instruction instruction;
  Location result;
  std::array<Location, 3> operands;
};

struct Allocation {
  std::vector<Located> code;
  std::vector<std::byte> constants;  ///< Each is aligned to its width.
  int stack_bytes = 0;
};

Allocation allocate_registers(const Function& function);

}  // namespace tandem::codegen
