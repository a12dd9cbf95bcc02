#include "tandem/graph/passes/analysis.h"

#include "tandem/ops/conv.h"
#include "tandem/ops/internal/attributes.h"

namespace tandem::passes {

std::vector<int> use_counts(const Graph& graph) {
  std::vector<int> counts(graph.values.size());
  for (const Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) ++counts[input];
  }
  for_each_exit(graph, [&](ValueId value) { ++counts[value]; });
  return counts;
}

std::vector<bool> invariant_inputs(const Graph& graph) {
  std::vector<bool> invariant(graph.values.size());
  for (const auto& constant : graph.constants) invariant[constant.value] = true;
  for (const auto& capture : graph.variables) invariant[capture.initial] = !capture.is_written();
  return invariant;
}

std::vector<bool> invariant_values(const Graph& graph) {
  std::vector<bool> invariant = invariant_inputs(graph);
  for (const Node& node : graph.nodes) {
    const bool all =
        std::ranges::all_of(node.inputs, [&](ValueId input) -> bool { return invariant[input]; });
    for (const ValueId output : node.outputs) invariant[output] = all;
  }
  return invariant;
}

std::vector<bool> nodes_needed_for(const Graph& graph, std::vector<bool>& wanted) {
  std::vector<bool> needed(graph.nodes.size());
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    needed[i] = node.op->may_fail || std::ranges::any_of(node.outputs, [&](ValueId output) -> bool {
                  return wanted[output];
                });
    if (!needed[i]) continue;
    for (const ValueId input : node.inputs) wanted[input] = true;
  }
  return needed;
}

bool is_per_channel(const Spec& operand, const Spec& output,
                    const detail::Contraction& contraction) {
  const int axis = resolve_axis("contraction", contraction.output_channel_axis, output);
  const int own_axis = axis - (output.rank() - operand.rank());
  return own_axis >= 0 && operand.shape()[own_axis] == output.shape()[axis] &&
         operand.numel() == output.shape()[axis] && operand.numel() != 0;
}

bool is_unpadded(const Window& window) {
  const auto [top, bottom, left, right] = window.padding;
  return top == 0 && bottom == 0 && left == 0 && right == 0;
}

bool is_pointwise(const Node& node, const Op& op) {
  if (node.op != &op) return false;
  const Window window = node.attrs.as<ConvAttrs>().window;
  return is_unpadded(window) && window.size.height * window.size.width == 1 &&
         window.stride.height * window.stride.width == 1;
}

}  // namespace tandem::passes
