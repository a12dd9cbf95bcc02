// ReLU and its gradient commute with a max pool, after which there are fewer values. Both rewrites
// are exact: a window's gradient goes to its largest value, which is the pooled one.
#include <map>

#include "tandem/graph/passes/analysis.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/ops/activation.h"
#include "tandem/ops/pool.h"

namespace tandem::passes {
namespace {

// A value's max pool, and the nodes of its backward pass, as node indices.
struct Pooled {
  int relu = -1, pool = -1, spread = -1, mask = -1;
};

std::map<ValueId, Pooled> find_pooled(const Graph& graph, const std::vector<int>& uses) {
  std::map<ValueId, Pooled> found;
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    const Node& node = graph.nodes[i];
    if (node.op == &ops::relu) found[node.outputs[0]].relu = i;
    if (node.op == &ops::max_pool2d && found[node.inputs[0]].pool < 0)
      found[node.inputs[0]].pool = i;
    if (node.op != &ops::max_pool2d_gradient && node.op != &ops::relu_gradient) continue;
    Pooled& entry = found[node.inputs[1]];
    if (entry.pool < 0 || entry.mask >= 0) continue;
    if (node.op == &ops::max_pool2d_gradient) {
      if (node.attrs == graph.nodes[entry.pool].attrs) entry.spread = i;
    } else if (entry.spread >= 0 && node.inputs[0] == graph.nodes[entry.spread].outputs[0] &&
               uses[node.inputs[0]] == 1 &&
               graph.values[graph.nodes[entry.spread].inputs[0]] ==
                   graph.values[graph.nodes[entry.pool].outputs[0]]) {
      entry.mask = i;
    }
  }
  std::erase_if(found, [](const auto& entry) { return entry.second.pool < 0; });
  return found;
}

}  // namespace

void pool_before_relu(Graph& graph) {
  const std::vector<int> uses = use_counts(graph);
  std::vector<Node>& nodes = graph.nodes;
  const std::map<ValueId, Pooled> found = find_pooled(graph, uses);
  if (found.empty()) return;
  // Each pair of nodes trades places and operands. Both go where the later one was.
  std::vector<std::vector<Node>> placed(nodes.size());
  const auto replace = [&](int first, int second, const Node& early, const Node& late) {
    nodes[first].op = nodes[second].op = nullptr;
    placed[second] = {early, late};
  };
  for (const auto& [value, at] : found) {
    Node pool = nodes[at.pool];
    const ValueId pooled = pool.outputs[0];
    const Spec small = graph.values[pooled];
    const bool sinks = at.relu >= 0 && uses[value] == (at.mask >= 0 ? 3 : 1) &&
                       graph.values[nodes[at.relu].inputs[0]] == graph.values[value];
    const ValueId image = sinks ? nodes[at.relu].inputs[0] : value;
    if (at.mask >= 0) {
      Node spread = nodes[at.spread];
      Node mask = nodes[at.mask];
      spread.outputs = std::exchange(mask.outputs, {graph.add_value(small)});
      mask.inputs = {spread.inputs[0], pooled};
      spread.inputs = {mask.outputs[0], image};
      replace(at.spread, at.mask, mask, spread);
    }
    if (sinks) {
      Node relu = nodes[at.relu];
      pool.inputs = {image};
      relu.inputs = pool.outputs = {graph.add_value(small)};
      relu.outputs = {pooled};
      replace(at.relu, at.pool, pool, relu);
    }
  }
  std::vector<Node> result;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i].op != nullptr) result.push_back(std::move(nodes[i]));
    std::ranges::move(placed[i], std::back_inserter(result));
  }
  nodes = std::move(result);
}

}  // namespace tandem::passes
