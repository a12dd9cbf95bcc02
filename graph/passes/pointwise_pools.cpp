// An average pool mixes only pixels, and a 1x1 convolution only channels, so either may go first.
// The convolution and both its gradients move to the pool's small side.
#include <map>

#include "tandem/graph/internal/tracer.h"
#include "tandem/graph/passes/analysis.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/ops/conv.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/norm.h"
#include "tandem/ops/pool.h"

namespace tandem::passes {
namespace {

bool is_average(const Node& node, const Op& op) {
  return node.op == &op && is_unpadded(node.attrs.as<PoolAttrs>().window);
}

// A pixel that no window covers still reaches the plain gradients if it is NaN.
bool covers_image(const Node& pool) {
  const auto attrs = pool.attrs.as<PoolAttrs>();
  const Window& w = attrs.window;
  return std::ranges::all_of(std::array{&Size2d::height, &Size2d::width}, [&](auto side) {
    return w.stride.*side <= w.size.*side &&
           (attrs.image.*side - w.size.*side) % w.stride.*side == 0;
  });
}

class Rewriter {
 public:
  explicit Rewriter(Graph& graph) : tracer_(graph) {}

  // What replaces `node`, whose last image operand comes from `source`; or nothing.
  Tensor rewritten(const Node& node, const Node& source, bool may_delay_source) {
    tracer_.scope = node.scope;
    if (is_average(node, ops::avg_pool2d) && is_pointwise(source, ops::conv2d) &&
        may_delay_source) {
      tracer_.scope = source.scope;
      TensorList operands = operands_of(source);
      operands[0] = pooled(source.inputs[0], node.attrs);
      return on_small_side(source, operands);
    }
    if (!is_average(source, ops::avg_pool2d_gradient) || !covers_image(source)) return {};
    const Tensor upstream = tracer_.tensor_of(source.inputs[0]);
    if (is_pointwise(node, ops::conv2d_weight_gradient))
      return on_small_side(node, {pooled(node.inputs[0], source.attrs), upstream});
    if (!is_pointwise(node, ops::conv2d_input_gradient)) return {};
    const Tensor small = on_small_side(node, {upstream, tracer_.tensor_of(node.inputs[1])});
    return apply(ops::avg_pool2d_gradient, {small}, source.attrs);
  }

 private:
  TensorList operands_of(const Node& node) {
    TensorList operands;
    for (const ValueId input : node.inputs) operands.push_back(tracer_.tensor_of(input));
    return operands;
  }

  Tensor pooled(ValueId image, const Attrs& attrs) {
    return apply(ops::avg_pool2d, {tracer_.tensor_of(image)}, attrs);
  }

  static Tensor on_small_side(const Node& convolution, const TensorList& operands) {
    auto attrs = convolution.attrs.as<ConvAttrs>();
    attrs.image = {operands[0].size(2), operands[0].size(3)};
    return apply(*convolution.op, PoolVector<TensorRef>(operands.begin(), operands.end()),
                 Attrs::of(attrs));
  }

  detail::GraphTracer tracer_;
};

}  // namespace

void pool_before_pointwise(Graph& graph) {
  if (std::ranges::none_of(graph.nodes, [](const Node& node) {
        return node.op == &ops::avg_pool2d || node.op == &ops::avg_pool2d_gradient;
      }))
    return;
  const std::vector<int> uses = use_counts(graph);
  // A forward pass that rounds differently flips some ReLUs, which moves gradients far more than it
  // moves results. So in training only the backward pass, which is linear, changes.
  const bool trains = std::ranges::any_of(graph.nodes, [](const Node& node) {
    return node.op == &ops::channel_moments || node.op == &ops::avg_pool2d_gradient;
  });
  std::map<ValueId, Node> sources;
  Rewriter rewriter(graph);
  bool has_changed = false;
  for (Node& node : take_nodes(graph)) {
    const Spec output = graph.values[node.outputs[0]];
    const ValueId operand = node.inputs[node.op == &ops::conv2d_weight_gradient ? 1 : 0];
    // 16-bit results would be rounded at other places, and a GPU may pick another memory order.
    const bool may_move = sources.contains(operand) && output.device().is_cpu() &&
                          compute_dtype(output.dtype()) == output.dtype();
    if (may_move &&
        rewriter.rewritten(node, sources.at(operand), !trains && uses[operand] == 1).defined()) {
      graph.nodes.back().outputs = node.outputs;
      has_changed = true;
      continue;
    }
    if (node.op == &ops::conv2d || node.op == &ops::avg_pool2d_gradient)
      sources.emplace(node.outputs[0], node);
    graph.nodes.push_back(std::move(node));
  }
  if (!has_changed) return;
  merge_common_subexpressions(graph);
  remove_dead_code(graph);
}

}  // namespace tandem::passes
