// Questions that several passes ask of a graph. Each answer is indexed by ValueId.
#pragma once

#include <vector>

#include "tandem/graph/graph.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/window.h"

namespace tandem::passes {

/// Calls `visit(value)` on the results and the Variables' final values.
template <class AnyGraph, class Visit>
void for_each_exit(AnyGraph& graph, const Visit& visit) {
  for (auto& result : graph.results) visit(result);
  for (auto& capture : graph.variables) visit(capture.final);
}

/// For a pass that writes the nodes again. It leaves room for as many.
inline std::vector<Node> take_nodes(Graph& graph) {
  std::vector<Node> nodes;
  nodes.reserve(graph.nodes.size() + (graph.nodes.size() / 8));
  nodes.swap(graph.nodes);
  return nodes;
}

/// Reads by nodes, and as exits.
std::vector<int> use_counts(const Graph& graph);

/// The constants, and the Variables that the graph never writes.
std::vector<bool> invariant_inputs(const Graph& graph);
/// Those, and all that is computed from them alone.
std::vector<bool> invariant_values(const Graph& graph);

/// For each node, whether it may fail on its data, or feeds such a node or a `wanted` value.
/// Marks those nodes' inputs as wanted too.
std::vector<bool> nodes_needed_for(const Graph& graph, std::vector<bool>& wanted);

/// Whether `operand`, broadcast against a contraction's `output`, has one value for each channel.
bool is_per_channel(const Spec& operand, const Spec& output,
                    const detail::Contraction& contraction);

bool is_unpadded(const Window& window);
/// Whether the node is this convolution op, with a 1x1 filter, no stride and no padding.
bool is_pointwise(const Node& node, const Op& op);

}  // namespace tandem::passes
