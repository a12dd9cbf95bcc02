#pragma once

#include <chrono>
#include <cstdint>

#include "tandem/runtime/dispatch.h"
#include "tandem/runtime/internal/listener.h"

namespace tandem {
class Profiler;
class UndoLog;
}  // namespace tandem

namespace tandem::detail {

class KernelCache;
class Stream;

/// All of a thread's dispatch state.
struct Context {
  Recorder* newest_recorder = nullptr;
  Tracer* tracer = nullptr;
  Stream* stream = nullptr;
  Profiler* profiler = nullptr;
  std::chrono::nanoseconds dispatch_delay{};
  bool checks_nans = false;
  std::optional<DType> autocast;
  Device device;
  UndoLog* undo_log = nullptr;
  std::string* scope = nullptr;  ///< The tracer's or the profiler's path of NameScopes.
  uint64_t paused_through = 0;   ///< Recorders with a serial up to this one hear nothing.
  Settings settings;
  KernelCache* kernels = nullptr;
  uint64_t next_id = 0;
  uint64_t id_limit = 0;
  DispatchCounts counts;
  Stream* own_stream = nullptr;  ///< From its first AsyncScope on. It is `stream` inside one.
  bool is_in_graph = false;      ///< See WorkersStayAwake.
  bool holds_workers = false;
  bool generates_code = false;  ///< Whether the kernels now being prepared may be machine code.

  /// Written so that it compiles to one branch.
  bool has_no_listener() const {
    const auto bits = [](const void* pointer) { return reinterpret_cast<intptr_t>(pointer); };
    return (bits(newest_recorder) | bits(tracer) | bits(stream) | bits(profiler) |
            dispatch_delay.count() | static_cast<intptr_t>(checks_nans)) == 0;
  }
};

[[gnu::tls_model("initial-exec")]] extern constinit thread_local Context context;

void reserve_ids();

/// Unique in the process, never 0, and rising on each thread.
inline uint64_t fresh_id() {
  if (context.next_id == context.id_limit) reserve_ids();
  return context.next_id++;
}

/// Calls `visit(recorder)` for each recorder that is not paused, newest first.
template <class Visit>
void for_each_recorder(const Visit& visit) {
  for (Recorder* recorder = context.newest_recorder;
       recorder != nullptr && recorder->serial() > context.paused_through;
       recorder = recorder->older()) {
    visit(*recorder);
  }
}

inline bool is_recording() {
  return context.newest_recorder != nullptr &&
         context.newest_recorder->serial() > context.paused_through;
}

void release_workers();

/// While it lives, the workers that a kernel has woken do not go back to sleep.
class WorkersStayAwake : Pinned {
 public:
  ~WorkersStayAwake() {
    if (!in_graph_.before() && context.holds_workers) release_workers();
  }

 private:
  Override<bool> in_graph_{context.is_in_graph, true};
};

/// Hands every op to `tracer` while it lives, with the tapes outside paused. Null suspends a trace.
class TracerScope {
 public:
  explicit TracerScope(Tracer* tracer)
      : tracer_(context.tracer, tracer),
        path_(context.scope, tracer != nullptr ? &tracer->scope : context.scope) {}

 private:
  NoGrad pause_outer_tapes_;
  Override<Tracer*> tracer_;
  Override<std::string*> path_;
};

}  // namespace tandem::detail
