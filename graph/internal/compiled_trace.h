// One trace of a function: what it assumed, and the graphs that stand in for it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tandem/autodiff/tape.h"
#include "tandem/graph/internal/executable.h"
#include "tandem/graph/internal/tracer.h"
#include "tandem/graph/trace.h"

namespace tandem::detail {

/// What a call looks like from outside the function.
struct CallKey {
  const Flat& arguments;
  const void* argument_types;
  bool is_taped;
};

class CompiledTrace {
 public:
  CompiledTrace(const CallKey& key, FlatFunction function, const TraceOptions& options,
                const std::shared_ptr<PreludeStore>& store);

  bool matches(const CallKey& key) const;
  /// Why a call that does not match cannot use this trace.
  std::string difference(const CallKey& key) const;

  /// Whether a tape wants the gradient of a tensor that this trace froze as a constant.
  bool hides_a_tracked_tensor() const;

  Flat run(const Flat& arguments) const;

  bool writes_variables() const { return forward_->writes_variables(); }
  PlanStats stats() const;

 private:
  void trace_backward(Graph& graph, GraphTracer& tracer, Tape& tape, const Flat& placeholders,
                      Graph& backward);
  void record_on_tape(const Flat& arguments, TensorList variables, Flat& results) const;

  PoolVector<Flat::Item> items_;
  std::vector<Spec> specs_;
  const void* argument_types_;
  Settings settings_;
  bool is_taped_;
  std::vector<bool> is_tracked_;  // By tensor argument, under a tape.
  SwitchValues switches_read_;
  SwitchValues switches_written_;
  std::vector<uint64_t> captured_tensors_;

  Flat result_structure_;
  size_t result_count_ = 0;
  int64_t traced_ops_ = 0;
  std::unique_ptr<const Executable> forward_;

  // Under a tape, the forward graph also returns what the backward graph reads. The backward
  // graph takes those values, then the results' gradients.
  std::shared_ptr<const Executable> backward_;
  std::vector<Variable> trainable_;
};

}  // namespace tandem::detail
