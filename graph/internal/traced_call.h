// What running a function under the tracer yields.
#pragma once

#include <string>
#include <vector>

#include "tandem/autodiff/tape.h"
#include "tandem/graph/internal/tracer.h"
#include "tandem/graph/trace.h"

namespace tandem::detail {

struct TracedCall {
  /// With `is_taped`, also traces the gradient of every argument that a tape tracks, and of every
  /// trainable Variable.
  TracedCall(FlatFunction function, const Flat& arguments, bool is_taped);

  /// How a later trace of the same signature differs, or nothing.
  std::string change_in(const TracedCall& later) const;

  /// Whether arguments with the traced specs also have the values that `specialize` gave.
  bool has_values_read(const Flat& arguments) const;

  Graph graph;
  Flat result_structure;  ///< With no tensors.
  size_t result_count = 0;

  ArgumentValues arguments_read;
  SwitchValues switches_read;
  SwitchValues switches_written;
  std::vector<uint64_t> captured_tensors;

  // Under a tape, `graph` also returns what `backward` reads. That takes those values, then the
  // results' gradients, and gives those of `trainable`, then of the tracked arguments.
  Graph backward;
  /// False if the gradient threw or wrote a Variable. Both graphs are then empty.
  bool has_backward = false;
  std::vector<Variable> trainable;
  std::vector<bool> is_tracked;  ///< By tensor argument.

 private:
  bool trace_backward(GraphTracer& tracer, Tape& tape, const Flat& placeholders);
};

}  // namespace tandem::detail
