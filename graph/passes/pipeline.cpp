#include "tandem/graph/internal/batching.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/transfer.h"

namespace tandem::passes {
namespace {

void find_device(const Graph& graph, Device& device) {
  for (const Spec& value : graph.values) {
    if (!device.is_cpu() && !value.device().is_cpu() && value.device() != device) {
      fail("trace: the function uses both {} and {}; trace one function for each",
           to_string(device), to_string(value.device()));
    }
    if (!value.device().is_cpu()) device = value.device();
  }
  for (const Node& node : graph.nodes) {
    for (const Graph& body : detail::bodies_of(node.attrs)) find_device(body, device);
  }
}

void place_on(Graph& graph, Device device) {
  for (Spec& value : graph.values) value = value.on(device);
  for (Graph::Constant& constant : graph.constants)
    constant.tensor = detail::copy_to(constant.tensor, device);
  for (Node& node : graph.nodes)
    detail::edit_bodies(node, [&](Graph& body) { place_on(body, device); });
  run(graph, [](Rewriter& placed) {
    for (const NodeId id : placed.nodes()) {
      if (placed[id].op != &ops::transfer) continue;
      placed.replace_uses(placed.output(id), placed[id].inputs[0]);
      placed.erase(id);
    }
  });
}

// Whether it rounds floats to bytes. There a last bit can move a code by a whole step.
bool quantises(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    if (node.op != &ops::cast) return std::ranges::any_of(detail::bodies_of(node.attrs), quantises);
    const DType output = graph.values[node.outputs[0]].dtype();
    return is_float(graph.values[node.inputs[0]].dtype()) && (output == u8 || output == i8);
  });
}

void optimise_level(Graph& graph, const TraceOptions& options, bool is_body) {
  const auto finish = [&](const char* name) {
    detail::verify_outline(graph);  // Each body has its own turn.
    if (options.on_pass && !is_body) options.on_pass(name, graph);
  };
  finish("traced");
  const auto run_if = [&](const char* name, bool is_enabled, const auto& pass) {
    if (!is_enabled) return;
    run(graph, pass);
    finish(name);
  };
  // This one and the hoisting reach into all bodies by themselves.
  run_if("remove_dead_code", options.remove_dead_code && !is_body, remove_dead_code);
  if (options.batch_maps && !is_body && std::ranges::any_of(graph.nodes, detail::has_map)) {
    detail::batch_maps(graph);
    finish("batch_maps");
    run_if("remove_dead_code", options.remove_dead_code, remove_dead_code);
  }
  const bool has_bodies = std::ranges::any_of(
      graph.nodes, [](const Node& node) { return !detail::bodies_of(node.attrs).empty(); });
  if (has_bodies && !is_body) {
    run_if("hoist_invariants", options.fold_constants, hoist_invariants);
    run_if("remove_dead_code", options.fold_constants && options.remove_dead_code,
           remove_dead_code);
  }
  run_if("fuse_attention", options.fuse_attention, fuse_attention);
  run_if("merge_common_subexpressions", options.merge_common_subexpressions,
         merge_common_subexpressions);
  run_if("compute_only_slices", options.compute_only_slices, compute_only_slices);
  run_if("share_statistics", options.fuse_statistics, share_statistics);
  run_if("pool_before_pointwise", options.pool_before_pointwise, pool_before_pointwise);
  run_if("join_affine", options.fold_batch_norm, join_affine);
  run_if("fold_batch_norm", options.fold_batch_norm, fold_batch_norm);
  run_if("fuse_prologues", options.fuse_epilogues, fuse_prologues);
  run_if("fuse_epilogues", options.fuse_epilogues, fuse_epilogues);
  run_if("relax_convolutions", options.relax_convolutions && options.fold_constants && !is_body,
         relax_convolutions);
  run_if("pool_before_relu", options.fuse_elementwise, pool_before_relu);
  run_if("chain_convolutions", options.fuse_epilogues, chain_convolutions);
  run_if("fold_constants", options.fold_constants && !is_body, fold_constants);
  run_if("order_checks_first", options.reuse_in_place, order_checks_first);
  run_if("fuse_elementwise", options.fuse_elementwise, fuse_elementwise);
  run_if("fuse_statistics", options.fuse_statistics, fuse_statistics);
  run_if("run_releases_early", options.plan_memory, run_releases_early);
  run_if("recompute_across_peak", options.plan_memory,
         [&](Rewriter& edited) { recompute_across_peak(edited, options.recompute_above_bytes); });
  run_if("grow_concats_in_place", options.reuse_in_place, grow_concats_in_place);
  if (!has_bodies) return;
  for (Node& node : graph.nodes)
    detail::edit_bodies(node, [&](Graph& body) { optimise_level(body, options, true); });
  finish("bodies");
}

}  // namespace

void run(Graph& graph, const std::function<void(Rewriter&)>& pass) {
  Rewriter rewriter(graph);
  pass(rewriter);
  rewriter.finish();
}

void place_on_one_device(Graph& graph) {
  Device device = cpu();
  find_device(graph, device);
  if (!device.is_cpu()) place_on(graph, device);
}

void optimise(Graph& graph, const TraceOptions& options) {
  TraceOptions allowed = options;
  if (quantises(graph))
    allowed.fuse_attention = allowed.compute_only_slices = allowed.pool_before_pointwise = false;
  optimise_level(graph, allowed, false);
  if (!options.fuse_elementwise || !options.fuse_loops) return;
  fuse_loops(graph);
  fuse_reductions(graph);
  verify(graph);
  if (options.on_pass) options.on_pass("fuse_loops", graph);
}

}  // namespace tandem::passes
