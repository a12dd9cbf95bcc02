// Runs of cheap f32 ops whose values stay in registers. A stage applies one op to eight vectors,
// and hands them to the next stage as its arguments. So a run costs about as much as a loop written
// for it, and still needs no compiler.
#pragma once

#include <array>

#include "tandem/runtime/op.h"

namespace tandem::cpu_backend {

/// Its true type depends on the instruction set.
using StageFunction = void (*)();

struct Stage {
  StageFunction function;
  std::array<int, 4> operands{};  ///< Indices of the tiles that it reads, or writes.
};

/// The stage that takes operand `carried` from the stage before; with -1, it takes none from there.
/// With `takes_numbers`, every operand but that one, or else the first, is one repeated value. Null
/// if the op has no stages.
StageFunction op_stage(const Op& op, int carried, bool takes_numbers);
/// Writes the carried values to its first operand, and carries them on unless it is the last.
StageFunction store_stage(bool is_last);

/// Runs the stages over whole groups of eight vectors, and returns how many elements that was. The
/// `streamed` tiles run on in main memory, and are fetched ahead.
int64_t run_stages(const Stage* stages, const void* const* tiles, int64_t count,
                   std::span<const int> streamed);

}  // namespace tandem::cpu_backend
