// The graph executor: a flat list of prepared kernels, with every operand at a fixed offset.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "tandem/graph/internal/prelude.h"
#include "tandem/graph/internal/schedule.h"
#include "tandem/graph/trace_stats.h"

namespace tandem::detail {

class Executable {
 public:
  /// Optimises, lowers and plans `graph`.
  Executable(Graph graph, const TraceOptions& options, std::shared_ptr<PreludeStore> store);

  /// Appends the results to `results`, and updates the Variables. A call that throws changes none.
  void run(std::span<const Tensor> arguments, TensorList& results) const;

  bool writes_variables() const { return !schedule_.writes.empty(); }
  const PlanStats& stats() const { return stats_; }

 private:
  // Base 0 is the arena. Each buffer outside it has a base of its own, found anew on every call.
  struct Address {
    int base;
    int64_t offset;
  };
  struct Launch {
    const Kernel* kernel;
    size_t first_operand;  // The inputs, the outputs, then the workspace.
    size_t inputs, outputs;
  };
  struct DeadBytes {
    int after_step;
    int64_t offset, bytes;
  };

  void assign_addresses(const TraceOptions& options);
  void add_launch(const Schedule::Step& step);
  const Tensor& tensor_of(BufferId id, std::span<const Tensor> arguments,
                          const TensorList& held) const;
  void launch_all(std::span<std::byte* const> bases) const;

  Schedule schedule_;
  Prelude prelude_;
  std::vector<Address> addresses_;  // By buffer.
  std::vector<BufferId> outside_;   // The buffer of each base from 1 on; the prelude's come first.
  std::vector<Launch> launches_;
  std::vector<Address> operands_;
  size_t most_operands_ = 0;
  std::vector<DeadBytes> poison_;
  PlanStats stats_;
};

}  // namespace tandem::detail
