// A trace is cut wherever the function reads a computed value on the host. The nodes up to a cut
// are compiled and run at once, and the rest of the trace holds only for the value that they gave.
// So the traces of one signature form a tree, and share the parts before they differ.
#pragma once

#include <mutex>

#include "tandem/graph/internal/executable.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/threads.h"

namespace tandem::detail {

/// The host needs a value where the trace cannot be cut. A traced call then runs op by op.
class NeedsValues : public NeedsEager {
 public:
  using NeedsEager::NeedsEager;
};

/// The host needs a value, but an argument is only a shape, as in an export.
class NeedsArgument : public Error {
 public:
  NeedsArgument(const Spec& argument, bool is_computed);

  Spec argument;
  bool is_computed;  ///< The value is computed from that argument, and is not it.
};

/// Waits for the values of an argument that the host reads, or computes from.
void require_values(const Tensor& argument, bool is_computed);

/// The nodes between two cuts. It writes no Variable: only what follows the last cut does.
struct Part {
  size_t end = 0;  ///< Of its nodes in the trace.
  std::vector<ValueId> inputs =
      {};  ///< Arguments of the trace, and what is live at the cut before.
  std::vector<ValueId> outputs =
      {};                          ///< The value that is read, and then those that it makes live.
  std::vector<ValueId> live = {};  ///< What later nodes may read, sorted.
  std::shared_ptr<const Executable> executable = nullptr;
};

struct Cut {
  std::shared_ptr<const Part> part;
  Tensor value;
};

/// How far one call has come. It goes on from there with any trace that has the same cuts so far.
class Progress {
 public:
  using WriteLock = FreedByFork<std::recursive_mutex>;

  /// `writing` is held by any call that overwrites Variables.
  Progress(const TensorList& arguments, const TraceOptions& options, WriteLock* writing = nullptr)
      : arguments_(&arguments), options_(&options), writing_(writing) {}

  bool is_on_path(std::span<const Cut> path) const;
  /// Runs the parts that are left of `path`. False once one gives another value.
  bool follow(std::span<const Cut> path);
  /// Arguments, or what is live at the last cut.
  TensorList tensors_of(std::span<const ValueId> ids) const;

  std::vector<Cut> cuts;

 private:
  friend class Cutter;

  void run(const std::shared_ptr<const Part>& part);

  const TensorList* arguments_;
  const TraceOptions* options_;
  WriteLock* writing_;
  TensorList live_;
};

/// Cuts one trace as it is made. The cuts that the call has passed already do not run again.
class Cutter {
 public:
  Cutter(const Graph& graph, Progress& progress) : graph_(&graph), progress_(&progress) {}

  /// Hears of each tensor that stands for a value. That is live while another handle to it is.
  void add_handle(const Tensor& handle, ValueId value) { handles_.emplace_back(handle, value); }
  /// Ends a part here, and gives what `value` is.
  Tensor cut(ValueId value);

  std::vector<Cut> cuts;

 private:
  Part next_part(ValueId read);

  const Graph* graph_;
  Progress* progress_;
  std::vector<std::pair<Tensor, ValueId>> handles_;
};

/// What `whole` does after its last cut, as a graph whose arguments are `inputs`.
Graph rest_of(const Graph& whole, const Part& last, std::vector<ValueId>& inputs);

bool has_same_bits(const Tensor& a, const Tensor& b);

}  // namespace tandem::detail
