// The graph executor. It finds a call's inputs, runs the schedule, and hands out results and new
// values of Variables.
#pragma once

#include "tandem/graph/internal/captured_arena.h"
#include "tandem/graph/internal/prelude.h"
#include "tandem/graph/trace_stats.h"

namespace tandem::detail {

class Executable : public std::enable_shared_from_this<Executable> {
 public:
  /// Optimises, lowers and plans `graph`.
  Executable(Graph graph, const TraceOptions& options);

  /// Appends the results to `results`, each with a new id, and updates the Variables. A call that
  /// throws changes none.
  void run(std::span<const Tensor> arguments, TensorList& results) const;

  bool writes_variables() const { return !schedule_.writes.empty(); }
  const Prelude& prelude() const { return prelude_; }
  PlanStats stats() const;

 private:
  class Frame;
  // Where a call finds an input.
  struct Source {
    Home home;
    int index;  // Of an argument, or of the prelude's buffer.
    const Tensor* tensor;
  };

  void run_planned(Frame& frame, bool is_queued) const;
  void run_unplanned(Frame& frame) const;
  void take_final_values(const Frame& frame, bool computed, TensorList& finals) const;

  std::vector<Spec> result_specs_;  // As traced, before the graph was put on one device.
  Schedule schedule_;
  Prelude prelude_;
  std::vector<Source> sources_;  // By slot.
  bool can_be_queued_ = false;
  std::optional<ArenaKernel> arena_kernel_;
  std::unique_ptr<CapturedArena> captured_;  // If it is planned, and on a device.
};

}  // namespace tandem::detail
