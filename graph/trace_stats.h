#pragma once

#include <cstdint>
#include <string>

namespace tandem {

/// One compiled graph, and what it costs on each call.
struct PlanStats {
  int64_t kernels = 0;
  int64_t arena_bytes = 0;        ///< 0 with no planner.
  int64_t arena_bound_bytes = 0;  ///< The most arena bytes live at once.
};

struct TraceStats {
  int64_t traces = 0;
  int64_t hits = 0;
  int64_t cached = 0;
  std::string last_retrace_reason;
  PlanStats plan;  ///< Of the most recently used trace.
  /// In the traced modes, the calls that could not use a graph.
  int64_t op_by_op_calls = 0;
  std::string last_op_by_op_reason;
};

}  // namespace tandem
