// The passes that only drop, merge, mark or reorder nodes.
#include <unordered_map>

#include "tandem/graph/internal/control_ops.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/runtime/internal/hash.h"

namespace tandem::passes {
namespace {

// Such as a cast from 16 bits: it fuses into each reader, where one shared result would be stored.
bool is_cheaper_to_repeat(const Rewriter& graph, const Node& node) {
  const Spec& output = graph.spec(node.outputs[0]);
  return node.op->elementwise && node.inputs.size() == 1 && output.numel() > 1 &&
         output.bytes() > graph.spec(node.inputs[0]).bytes();
}

uint64_t hash_of(const Node& node) {
  auto hash = reinterpret_cast<uint64_t>(node.op);
  const auto mix = [&](const auto& words) {
    for (const int64_t word : words) hash = detail::hash_mix(hash, word);
  };
  mix(node.inputs);
  mix(node.attrs.words());
  if (node.attrs.payload) mix(node.attrs.payload->key.words());
  return hash;
}

}  // namespace

void remove_dead_code(Rewriter& graph) {
  for (auto id = static_cast<NodeId>(graph.graph().nodes.size()); id-- > 0;) {
    if (graph[id].op == nullptr) continue;
    if (graph.uses(graph.output(id)) == 0) graph.erase_if_unused(id);
    if (graph[id].op != nullptr) remove_dead_operands(graph, id);
  }
  std::erase_if(graph.graph().constants,
                [&](const auto& constant) { return graph.uses(constant.value) == 0; });
  std::erase_if(graph.graph().variables, [&](const auto& capture) {
    return graph.uses(capture.initial) == 0 && !capture.is_written();
  });
}

void merge_common_subexpressions(Rewriter& graph) {
  std::unordered_map<uint64_t, NodeId> seen(graph.graph().nodes.size());
  for (const NodeId id : graph.nodes()) {
    const Node& node = graph[id];
    const Node& first = graph[seen.try_emplace(hash_of(node), id).first->second];
    if (&first == &node || !first.is_same_call(node) || is_cheaper_to_repeat(graph, node)) continue;
    for (size_t i = 0; i < node.outputs.size(); ++i)
      graph.replace_uses(node.outputs[i], first.outputs[i]);
    graph.erase(id);
  }
}

void fold_constants(Rewriter& graph) {
  for (Node& node : graph.graph().nodes) node.in_prelude = graph.is_invariant(node.outputs[0]);
}

void order_checks_first(Rewriter& graph) {
  if (!graph.backend().traits.has_queue &&
      std::ranges::none_of(graph.graph().variables, &Graph::Capture::is_written))
    return;
  std::vector<bool> is_needed(graph.graph().nodes.size());
  for (const NodeId id : graph.nodes() | std::views::reverse) {
    if (!is_needed[id] && !detail::may_fail(graph[id])) continue;
    graph.move_after(id, no_node);
    for (const ValueId input : graph[id].inputs) {
      if (graph.producer(input) != no_node) is_needed[graph.producer(input)] = true;
    }
  }
}

}  // namespace tandem::passes
