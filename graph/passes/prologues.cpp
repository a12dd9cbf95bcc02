// Batch norm and ReLU before a 1x1 convolution. The kernel applies them to each block of pixels as
// it stages it, so their result is never stored, nor kept for the backward pass.
#include <map>

#include "tandem/graph/internal/tracer.h"
#include "tandem/graph/passes/analysis.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/conv.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/norm.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::passes {
namespace {

bool accepts_prologue(const Node& node) {
  return (is_pointwise(node, ops::conv2d) || is_pointwise(node, ops::conv2d_weight_gradient)) &&
         node.attrs.as<ConvAttrs>().groups == 1;
}

bool is_batch_norm(const Graph& graph, const Node& node) {
  const Spec& image = graph.values[node.outputs[0]];
  const auto suits = [&](ValueId value) {
    return is_per_channel(graph.values[value], image,
                          {.output_channel_axis = 1, .weight_channel_axis = 0});
  };
  return (node.op == &ops::normalise || node.op == &ops::multiply_add) && image.rank() == 4 &&
         image.dtype() == f32 && image.device().is_cpu() && graph.values[node.inputs[0]] == image &&
         std::all_of(node.inputs.begin() + 1, node.inputs.end(), suits);
}

// The batch norm behind each ReLU's result whose readers can all do without it.
std::map<ValueId, Node> find_prologues(const Graph& graph) {
  const std::vector<bool> invariant = invariant_values(graph);
  std::vector<int> other_uses = use_counts(graph);
  std::vector<bool> is_convolved(graph.values.size());
  for (const Node& node : graph.nodes) {
    if (node.op == &ops::relu_gradient) --other_uses[node.inputs[1]];
    if (!accepts_prologue(node)) continue;
    --other_uses[node.inputs[0]];
    is_convolved[node.inputs[0]] = true;
  }
  std::map<ValueId, Node> norms;
  std::map<ValueId, Node> found;
  for (const Node& node : graph.nodes) {
    const ValueId output = node.outputs[0];
    if (is_batch_norm(graph, node) && !invariant[output] && other_uses[output] == 1)
      norms.emplace(output, node);
    if (node.op == &ops::relu && norms.contains(node.inputs[0]) && is_convolved[output] &&
        other_uses[output] == 0)
      found.emplace(output, norms.at(node.inputs[0]));
  }
  return found;
}

}  // namespace

void fuse_prologues(Graph& graph) {
  if (kernel_library() == KernelLibrary::onednn) return;
  const std::map<ValueId, Node> norms = find_prologues(graph);
  if (norms.empty()) return;
  detail::GraphTracer tracer(graph);
  for (Node& node : take_nodes(graph)) {
    tracer.scope = node.scope;
    if (accepts_prologue(node) && norms.contains(node.inputs[0])) {
      const std::vector<ValueId>& operands = norms.at(node.inputs[0]).inputs;
      node.inputs[0] = operands[0];
      if (operands.size() == 3) {  // A multiply_add has no centre.
        const DeviceScope on_host(cpu());
        node.inputs.push_back(tracer.value_of(zeros({graph.values[operands[1]].numel()})));
      }
      for (const ValueId values : std::span(operands).subspan(1))
        node.inputs.push_back(tracer.value_of(contiguous(flatten(tracer.tensor_of(values)))));
      node.attrs[0] |= Prologue::scale_shift_relu;
    } else if (node.op == &ops::relu_gradient && norms.contains(node.inputs[1])) {
      // A ReLU's input is positive where its result is.
      Node& again = graph.nodes.emplace_back(norms.at(node.inputs[1]));
      again.outputs[0] = node.inputs[1] = graph.add_value(Spec(graph.values[node.inputs[1]]));
    }
    graph.nodes.push_back(std::move(node));
  }
  remove_dead_code(graph);
}

}  // namespace tandem::passes
