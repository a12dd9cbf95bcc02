#include "tandem/graph/passes/passes.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/transfer.h"

namespace tandem::passes {
namespace {

struct Pass {
  const char* name;
  bool is_enabled;
  std::function<void(Rewriter&)> rewrite;
};

std::vector<Pass> pipeline(const TraceOptions& options) {
  return {
      {"remove_dead_code", options.remove_dead_code, remove_dead_code},
      {"merge_common_subexpressions", options.merge_common_subexpressions,
       merge_common_subexpressions},
      {"pool_before_pointwise", options.pool_before_pointwise, pool_before_pointwise},
      {"fold_batch_norm", options.fold_batch_norm, fold_batch_norm},
      {"fuse_prologues", options.fuse_epilogues, fuse_prologues},
      {"fuse_epilogues", options.fuse_epilogues, fuse_epilogues},
      {"pool_before_relu", options.fuse_elementwise, pool_before_relu},
      {"fold_constants", options.fold_constants, fold_constants},
      {"order_checks_first", options.reuse_in_place, order_checks_first},
      {"fuse_elementwise", options.fuse_elementwise, fuse_elementwise},
      {"run_releases_early", options.plan_memory, run_releases_early},
      {"recompute_across_peak", options.plan_memory,
       [&](Rewriter& graph) { recompute_across_peak(graph, options.recompute_above_bytes); }},
      {"grow_concats_in_place", options.reuse_in_place, grow_concats_in_place},
  };
}

}  // namespace

void run(Graph& graph, const std::function<void(Rewriter&)>& pass) {
  Rewriter rewriter(graph);
  pass(rewriter);
  rewriter.finish();
}

void place_on_one_device(Graph& graph) {
  Device device = cpu();
  for (const Spec& value : graph.values) {
    if (!device.is_cpu() && !value.device().is_cpu() && value.device() != device) {
      fail("trace: the function uses both {} and {}; trace one function for each",
           to_string(device), to_string(value.device()));
    }
    if (!value.device().is_cpu()) device = value.device();
  }
  if (device.is_cpu()) return;
  for (Spec& value : graph.values) value = value.on(device);
  for (Graph::Constant& constant : graph.constants)
    constant.tensor = detail::copy_to(constant.tensor, device);
  run(graph, [](Rewriter& placed) {
    for (const NodeId id : placed.nodes()) {
      if (placed[id].op != &ops::transfer) continue;
      placed.replace_uses(placed.output(id), placed[id].inputs[0]);
      placed.erase(id);
    }
  });
}

void optimise(Graph& graph, const TraceOptions& options) {
  const auto finish = [&](const char* name) {
    verify(graph);
    if (options.on_pass) options.on_pass(name, graph);
  };
  finish("traced");
  for (const Pass& pass : pipeline(options)) {
    if (!pass.is_enabled) continue;
    run(graph, pass.rewrite);
    finish(pass.name);
  }
}

}  // namespace tandem::passes
