

#include "tandem/graph/passes/passes.h"

namespace tandem::passes {
namespace {

struct Pass {
  const char* name;
  bool is_enabled;
  std::function<void(Graph&)> run;
};

std::vector<Pass> pipeline(const TraceOptions& options) {
  return {
      {"remove_dead_code", options.remove_dead_code, remove_dead_code},
      {"merge_common_subexpressions", options.merge_common_subexpressions,
       merge_common_subexpressions},
      {"pool_before_pointwise", options.pool_before_pointwise, pool_before_pointwise},
      {"fold_batch_norm", options.fold_batch_norm, fold_batch_norm},
      {"fuse_epilogues", options.fuse_epilogues, fuse_epilogues},
      {"fuse_prologues", options.fuse_epilogues, fuse_prologues},
      {"pool_before_relu", options.fuse_elementwise, pool_before_relu},
      {"fold_constants", options.fold_constants, fold_constants},
      {"order_checks_first", options.reuse_in_place, order_checks_first},
      {"fuse_elementwise", options.fuse_elementwise, fuse_elementwise},
      {"run_releases_early", options.plan_memory, run_releases_early},
      {"recompute_across_peak", options.plan_memory,
       [&](Graph& graph) { recompute_across_peak(graph, options.recompute_above_bytes); }},
      {"grow_concats_in_place", options.reuse_in_place, grow_concats_in_place},
  };
}

}  // namespace

void optimise(Graph& graph, const TraceOptions& options) {
  const auto finish = [&](const char* name) {
    verify(graph);
    if (options.on_pass) options.on_pass(name, graph);
  };
  finish("traced");
  for (const Pass& pass : pipeline(options)) {
    if (!pass.is_enabled) continue;
    pass.run(graph);
    finish(pass.name);
  }
}

}  // namespace tandem::passes
