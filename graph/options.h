#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace tandem {

struct Graph;

enum class Mode : uint8_t {
  eager,  ///< Calls the function, op by op.
  graph,  ///< Traces it once per signature, then runs the optimised and planned graph.
};

std::string to_string(Mode mode);

/// How a traced function is compiled. Each step can be switched off; docs/tracing.md has them all.
struct TraceOptions {
  bool remove_dead_code = true;
  bool merge_common_subexpressions = true;
  bool fold_batch_norm = true;
  bool fold_constants = true;
  bool fuse_epilogues = true;
  bool fuse_elementwise = true;
  bool reuse_in_place = true;
  bool plan_memory = true;

  /// For tests: fills arena bytes with NaN as soon as their value is dead.
  bool poison_dead_memory = false;
  /// The least recently used trace goes when there are more.
  size_t max_traces = 128;
  /// Sees each new graph as "traced", and again after each pass, under the pass's name.
  std::function<void(const std::string& pass, const Graph&)> on_pass = nullptr;
};

}  // namespace tandem
