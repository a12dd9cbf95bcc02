// One trace of a function: what it assumed, and the graphs that stand in for it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tandem/graph/internal/backward_graphs.h"
#include "tandem/graph/internal/traced_call.h"

namespace tandem::detail {

/// What a call looks like from outside the function.
struct CallKey {
  const Flat& arguments;
  const void* argument_types;
  bool is_taped;
};

class CompiledTrace {
 public:
  /// Without `keeps_graphs`, those of `call()` are empty.
  CompiledTrace(const CallKey& key, TracedCall call, const TraceOptions& options,
                const std::shared_ptr<PreludeStore>& store, bool keeps_graphs);

  bool matches(const CallKey& key) const;
  /// Why a call that does not match cannot use this trace.
  std::string difference(const CallKey& key) const;

  /// Whether a tape wants a gradient that this trace cannot give, as of a tensor that it froze.
  bool must_run_op_by_op() const;

  Flat run(const Flat& arguments) const;

  const TracedCall& call() const { return call_; }
  bool writes_variables() const { return forward_->writes_variables(); }
  PlanStats stats() const { return forward_->stats(); }

  bool is_prepared = false;

 private:
  bool has_own_generator() const;
  void record_on_tape(const Flat& arguments, TensorList variables, Flat& results) const;

  PoolVector<Flat::Item> items_;
  std::vector<Spec> specs_;
  const void* argument_types_;
  Settings settings_;
  std::optional<DType> autocast_;
  Device default_device_;
  bool is_taped_;
  uint64_t default_generator_ = 0;  // Its Variable's id, if the function drew from it.
  TracedCall call_;
  std::shared_ptr<const Executable> forward_;
  std::shared_ptr<BackwardGraphs> backward_;
};

}  // namespace tandem::detail
