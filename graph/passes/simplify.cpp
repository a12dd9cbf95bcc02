// The passes that only drop, merge, mark or reorder nodes.
#include <numeric>
#include <unordered_map>

#include "tandem/graph/passes/analysis.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/runtime/internal/hash.h"

namespace tandem::passes {
namespace {

// Moves the flagged nodes to the front, keeping the order on each side. Returns their count.
ptrdiff_t move_to_front(std::vector<Node>& nodes, const std::vector<bool>& flags) {
  std::vector<Node> others;
  size_t count = 0;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (flags[i]) {
      std::swap(nodes[count++], nodes[i]);
    } else {
      others.push_back(std::move(nodes[i]));
    }
  }
  std::ranges::move(others, nodes.begin() + static_cast<ptrdiff_t>(count));
  return static_cast<ptrdiff_t>(count);
}

// Such as a cast from 16 bits: it fuses into each reader, where one shared result would be stored.
bool is_cheaper_to_repeat(const Graph& graph, const Node& node) {
  const Spec& output = graph.values[node.outputs[0]];
  return node.op->elementwise && node.inputs.size() == 1 && output.numel() > 1 &&
         output.bytes() > graph.values[node.inputs[0]].bytes();
}

uint64_t hash_of(const Node& node) {
  auto hash = reinterpret_cast<uint64_t>(node.op);
  for (const int64_t word : node.attrs.words()) hash = detail::hash_mix(hash, word);
  for (const ValueId input : node.inputs) hash = detail::hash_mix(hash, input);
  return hash;
}

}  // namespace

void remove_dead_code(Graph& graph) {
  std::vector<bool> wanted(graph.values.size());
  for (const ValueId result : graph.results) wanted[result] = true;
  for (const auto& capture : graph.variables) {
    if (capture.is_written()) wanted[capture.final] = true;
  }
  graph.nodes.resize(move_to_front(graph.nodes, nodes_needed_for(graph, wanted)));
  std::erase_if(graph.constants, [&](const auto& constant) { return !wanted[constant.value]; });
  std::erase_if(graph.variables, [&](const auto& capture) {
    return !wanted[capture.initial] && !capture.is_written();
  });
}

void merge_common_subexpressions(Graph& graph) {
  std::vector<ValueId> replacement(graph.values.size());
  std::iota(replacement.begin(), replacement.end(), 0);
  std::unordered_map<uint64_t, const Node*> seen(graph.nodes.size());
  std::vector<bool> stays(graph.nodes.size());
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    Node& node = graph.nodes[i];
    for (ValueId& input : node.inputs) input = replacement[input];
    const Node& first = *seen.try_emplace(hash_of(node), &node).first->second;
    stays[i] = &first == &node || first.op != node.op || first.attrs != node.attrs ||
               first.inputs != node.inputs || is_cheaper_to_repeat(graph, node);
    for (size_t output = 0; output < node.outputs.size() && !stays[i]; ++output) {
      replacement[node.outputs[output]] = first.outputs[output];
    }
  }
  for_each_exit(graph, [&](ValueId& value) { value = replacement[value]; });
  graph.nodes.resize(move_to_front(graph.nodes, stays));
}

void fold_constants(Graph& graph) {
  const std::vector<bool> invariant = invariant_values(graph);
  for (Node& node : graph.nodes) node.in_prelude = invariant[node.outputs[0]];
}

void order_checks_first(Graph& graph) {
  const bool is_on_cpu = graph.values.empty() || graph.values[0].device().is_cpu();
  if (is_on_cpu && std::ranges::none_of(graph.variables, &Graph::Capture::is_written)) return;
  std::vector<bool> wanted(graph.values.size());
  move_to_front(graph.nodes, nodes_needed_for(graph, wanted));
}

}  // namespace tandem::passes
