// A graph lowered to kernels and buffers. Views are gone: each operand is a place in a buffer.
#pragma once

#include "tandem/graph/graph.h"
#include "tandem/graph/options.h"
#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/profiler.h"

namespace tandem::detail {

using BufferId = int;
inline constexpr BufferId no_buffer = -1;

/// Where a buffer's memory comes from. The first four are a call's inputs.
enum class Home : uint8_t {
  prelude,
  argument,
  variable,  ///< The value that a Variable has when the call starts.
  constant,
  result,  ///< Outlives the call, as a result or a Variable's new value.
  arena,
};

struct Schedule {
  struct Buffer {
    Home home;
    Spec spec;
    bool is_invariant = false;  ///< The prelude may read it.
    // As its home says. Whoever runs the schedule keeps its Variables alive.
    size_t argument = 0;
    VariableState* variable = nullptr;
    Tensor constant = {};

    int first = -1;  ///< The first step that writes it, if any does.
    int last = -1;   ///< The last step that touches it, or the number of steps if an exit reads it.
    int slot = 0;    ///< Its place among `tensors`.
  };

  struct Place {
    BufferId buffer = no_buffer;
    int64_t offset = 0;  ///< In bytes.
  };

  struct Step {
    std::shared_ptr<const Kernel> kernel;
    std::vector<Place> inputs;
    std::vector<BufferId> outputs;
    BufferId workspace = no_buffer;
    bool may_fail = false;
    bool has_bodies = false;  ///< It is a loop or a branch.
    /// The kernel's pairs in which the input is a whole buffer, laid out like the output, that the
    /// step reads in no other way.
    std::vector<Kernel::Overwrite> overwrites = {};

    /// If it writes part of a Variable before a step that may fail: what then takes that back, on
    /// the same buffers. It reads only input 1 and the workspace.
    std::shared_ptr<const Kernel> undo = nullptr;

    /// In the prelude: all that its outputs depend on, but for its inputs' values.
    std::optional<Key> recipe = std::nullopt;
    const Packing* packs = nullptr;  ///< Set if it packs an operand for a later step's kernel.

    // For the profiler.
    const char* name = "pack";
    std::string scope = {};
    Work work = {};
  };

  struct Exit {
    Place place;
    Spec spec;
    /// It is the whole of a buffer that each call makes, which no Variable or later result reads.
    bool is_own = false;
  };

  struct Write {
    VariableState* variable;  ///< Null for a loop's carry, which a failure need not leave intact.
    BufferId initial;
    Exit final;
    bool may_overwrite = false;  ///< The final value's buffer may be the Variable's own.
  };

  Device device;
  std::vector<Buffer> buffers;
  std::vector<Step> prelude;
  std::vector<Step> steps;
  std::vector<Exit> results;
  std::vector<Write> writes;
  /// The buffers that are tensors during a call: the inputs, the results, and with no planner the
  /// intermediates too.
  std::vector<BufferId> tensors;
  size_t input_count = 0;
};

/// Calls `run()`, which runs the step's kernel, and tells this thread's profiler if it has one.
template <class Run>
void run_profiled(const Schedule::Step& step, Device device, const Run& run) {
  Profiler* profiler = context.profiler;
  if (profiler == nullptr) {
    run();
    return;
  }
  const double start = profiler->now();
  profiler->time_kernel(device, run);
  profiler->finish(step.name, step.scope, start, start, step.work);
}

/// Prepares every kernel of a graph that is on one device. With the planner on, it adds a step for
/// each operand that a kernel wants packed; otherwise packed forms hang on their buffers, as in
/// eager mode. The prelude may pack the arguments from `first_invariant` on.
Schedule lower(const Graph& graph, const TraceOptions& options, size_t first_invariant = SIZE_MAX);

/// Sets each buffer's `first` and `last`.
void find_lifetimes(Schedule& schedule);

/// Lets outputs take over the buffers of dying inputs, and decides which Variables may be updated
/// in their own memory.
void reuse_in_place(Schedule& schedule);

}  // namespace tandem::detail
