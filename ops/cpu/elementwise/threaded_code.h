// Threaded code for runs of cheap f32 primitives. Each handler works on eight vectors, and passes
// them on in registers. So a run costs about as much as a loop written for it.
#pragma once

#include "tandem/runtime/op.h"

namespace tandem::cpu_backend {

struct Handler {
  using Function = void (*)();  ///< Its true type depends on the instruction set.

  /// Where a primitive's operands come from. An op of one input has `both`.
  enum class Carried : uint8_t { left, right, both };

  /// Null for an op that has none. With `is_number`, its tile is one repeated value.
  static Function of(const Op& op, Carried carried, bool is_number);
  /// Adds the product of its tile and its factor. It saves a store and a load in each such step.
  static Function add_product(bool factor_is_number);
  static Function load();
  /// It passes the vectors on, unless it is the last.
  static Function store(bool is_last);

  Function function;
  int tile;  ///< That it reads or writes.
  int factor = 0;
};

/// Runs the handlers over whole groups of eight vectors, and returns how many elements that was.
/// The `streamed` tiles run on in main memory, and are fetched ahead.
int64_t run_threaded(const Handler* handlers, const void* const* tiles, int64_t count,
                     std::span<const int> streamed);

}  // namespace tandem::cpu_backend
