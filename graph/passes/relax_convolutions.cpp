// cuDNN's precompiled engines can add a bias and a residual to a convolution, and take a ReLU. They
// cannot scale a channel, and the quick ones turn NaN into 0.
#include "tandem/graph/passes/passes.h"
#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/conv.h"
#include "tandem/ops/internal/fusion.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/norm.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::passes {
namespace {

// The inputs that a convolution's bias and epilogue read, or 0 for a part that it lacks.
struct Layer {
  int bias = 0, centre = 0, scale = 0, shift = 0, residual = 0;
  bool has_relu = false;
};

std::optional<Layer> layer_of(const Rewriter& graph, const Node& node) {
  if (node.op != &ops::conv2d || !node.attrs.payload || node.outputs.size() != 1)
    return std::nullopt;
  using enum detail::StepMatcher::Operand;
  const std::vector<Spec> inputs = graph.graph().specs_of(node.inputs);
  detail::StepMatcher next(
      {*node.op, inputs, {&graph.spec(node.outputs[0]), 1}, node.attrs, 1, {}});
  Layer layer;
  next.take(ops::add, per_channel, {&layer.bias});
  next.take(ops::normalise, per_channel, {&layer.centre, &layer.scale, &layer.shift});
  next.take(ops::add, like_output, {&layer.residual});
  layer.has_relu = next.take(ops::relu);
  if (next.rest() || (layer.bias == 0 && layer.scale == 0)) return std::nullopt;
  // Otherwise the filters would be scaled on every call.
  const auto is_fixed = [&](int input) {
    return input == 0 || graph.is_invariant(node.inputs[input]);
  };
  if (layer.scale != 0 &&
      !std::ranges::all_of(std::array{1, layer.bias, layer.centre, layer.scale, layer.shift},
                           is_fixed))
    return std::nullopt;
  return layer;
}

void relax(Rewriter& graph, NodeId id, const Layer& layer) {
  Node node = graph[id];
  const std::vector<ValueId> old = node.inputs;
  const Spec output = graph.spec(node.outputs[0]);
  const auto computed = [&](std::initializer_list<int> inputs, const auto& body) {
    std::vector<ValueId> values;
    for (const int input : inputs) values.push_back(old[input]);
    return graph.insert(id, values, body);
  };
  node.inputs = {old[0], old[1]};
  if (layer.scale == 0) {
    node.inputs.push_back(
        computed({layer.bias}, [](const TensorList& x) { return contiguous(flatten(x[0])); }));
  } else {
    node.inputs[1] = computed(
        {1, layer.scale}, [](const TensorList& x) { return x[0] * reshape(x[1], {-1, 1, 1, 1}); });
    node.inputs.push_back(computed(
        {layer.centre, layer.scale, layer.shift, layer.bias != 0 ? layer.bias : layer.centre},
        [&](const TensorList& x) {
          const Tensor offset = layer.bias != 0 ? flatten(x[3]) - flatten(x[0]) : -flatten(x[0]);
          return (offset * flatten(x[1])) + flatten(x[2]);
        }));
  }

  const DType dtype = output.dtype();
  detail::Program epilogue = detail::Program::identity(output);
  int value = epilogue.outputs[0];
  if (layer.residual != 0) {
    value = epilogue.apply(ops::add, {value, epilogue.load(3, dtype)}, dtype);
    node.inputs.push_back(old[layer.residual]);
  }
  if (layer.has_relu)
    value = epilogue.apply(ops::at_least, {epilogue.number(0, dtype), value}, dtype);
  epilogue.outputs = {value};
  detail::Fusion fusion{.has_bias = true};
  if (epilogue.op_count() != 0) fusion.epilogue = std::move(epilogue);
  node.attrs = node.attrs.with(std::move(fusion));
  graph.replace(id, std::move(node));
  for (const ValueId input : old) graph.erase_if_unused(graph.producer(input));
}

}  // namespace

void relax_convolutions(Rewriter& graph) {
  if (!graph.backend().traits.has_queue) return;
  for (const NodeId id : graph.nodes()) {
    if (const std::optional<Layer> layer = layer_of(graph, graph[id])) relax(graph, id, *layer);
  }
}

}  // namespace tandem::passes
