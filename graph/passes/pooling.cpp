// Rewrites that move work to the small side of a pool.
#include <map>

#include "tandem/graph/passes/passes.h"
#include "tandem/ops/internal/attributes.h"

namespace tandem::passes {
namespace {

bool is_forward(const Rewriter& graph, NodeId id, Kind kind) {
  return graph.is(id, kind) && graph[id].op->traits.gradient_of == nullptr;
}

bool is_backward(const Rewriter& graph, NodeId id, Kind kind) {
  return graph.is(id, kind) && !is_forward(graph, id, kind);
}

// A pixel that no window covers still reaches the plain gradients if it is NaN.
bool covers_image(const PoolAttrs& pool) {
  const Window& w = pool.window;
  return w.is_unpadded() &&
         std::ranges::all_of(std::array{&Size2d::height, &Size2d::width}, [&](auto side) {
           return w.stride.*side <= w.size.*side &&
                  (pool.image.*side - w.size.*side) % w.stride.*side == 0;
         });
}

// A node to take another's place.
Node reading(Node node, std::vector<ValueId> inputs) {
  node.inputs = std::move(inputs);
  node.outputs.clear();
  return node;
}

// So that the convolutions of one image share its pool.
using PooledImages = std::map<Key, ValueId>;

ValueId pooled(Rewriter& graph, PooledImages& known, NodeId before, const Node& pool,
               ValueId image) {
  const auto [found, is_new] = known.try_emplace(Key(image, pool.attrs.words()));
  if (is_new) found->second = graph.insert(before, pool, {image});
  return found->second;
}

Node on_small_side(const Rewriter& graph, NodeId convolution, const std::vector<ValueId>& inputs) {
  Node node = reading(graph[convolution], inputs);
  auto attrs = node.attrs.as<ConvAttrs>();
  attrs.image = {graph.spec(inputs[0]).shape()[2], graph.spec(inputs[0]).shape()[3]};
  node.attrs = Attrs::of(attrs);
  return node;
}

// `gradient` is one of a convolution's, and reads `spread`, which is a pool's.
void move_backward(Rewriter& graph, PooledImages& known, NodeId gradient, Node spread) {
  const ValueId upstream = spread.inputs[0];
  const std::vector<ValueId> inputs = graph[gradient].inputs;
  if (graph[gradient].op->traits.by_input == 0) {
    const Node small = on_small_side(graph, gradient, {upstream, inputs[1]});
    graph.replace(gradient, reading(spread, {graph.insert(gradient, small, small.inputs)}));
  } else {
    spread.op = spread.op->traits.gradient_of;
    const ValueId image = pooled(graph, known, gradient, spread, inputs[0]);
    graph.replace(gradient, on_small_side(graph, gradient, {image, upstream}));
  }
}

// The gradient of this max pool that only a gate on the pool's image reads, if there is one.
NodeId gated_gradient(const Rewriter& graph, NodeId pool) {
  const ValueId image = graph[pool].inputs[0];
  for (const NodeId id : graph.readers(image)) {
    if (id < pool || graph[id].op->traits.gradient_of != graph[pool].op) continue;
    const NodeId gate = graph.only_reader(graph.output(id));
    if (graph[id].attrs == graph[pool].attrs && graph[id].inputs[1] == image &&
        graph.spec(graph[id].inputs[0]) == graph.spec(graph.output(pool)) &&
        graph.is(gate, Kind::gate) && !graph.is_new(gate) && graph[gate].inputs[1] == image)
      return id;
  }
  return no_node;
}

}  // namespace

// An average pool mixes only pixels, and a 1x1 convolution only channels, so either may go first.
void pool_before_pointwise(Rewriter& graph) {
  if (!graph.backend().traits.is_channels_last) return;
  // A forward pass that rounds differently flips some ReLUs, which moves gradients far more than it
  // moves results. So in training only the backward pass, which is linear, changes.
  const bool trains = std::ranges::any_of(
      graph.nodes(), [&](NodeId id) { return graph[id].op->traits.is_for_training; });
  const auto window = [&](NodeId id) { return graph[id].attrs.as<Window>(); };
  PooledImages known;
  for (const NodeId id : graph.nodes()) {
    const DType dtype = graph.spec(graph.output(id)).dtype();
    if (compute_dtype(dtype) != dtype) continue;  // It would be rounded at other places.
    if (graph[id].inputs.empty()) continue;       // A loop may have none.
    const ValueId operand = graph[id].inputs[graph[id].op->traits.by_input];
    const NodeId source = graph.producer(operand);
    if (!trains && is_forward(graph, id, Kind::mean) && window(id).is_unpadded() &&
        is_forward(graph, source, Kind::weighted_sum) && window(source).is_pointwise() &&
        graph.uses(operand) == 1) {
      std::vector<ValueId> inputs = graph[source].inputs;
      inputs[0] = pooled(graph, known, id, graph[id], inputs[0]);
      graph.replace(id, on_small_side(graph, source, inputs));
      graph.erase(source);
    } else if (is_backward(graph, id, Kind::weighted_sum) && window(id).is_pointwise() &&
               is_backward(graph, source, Kind::mean) &&
               covers_image(graph[source].attrs.as<PoolAttrs>())) {
      move_backward(graph, known, id, graph[source]);
      graph.erase_if_unused(source);
    }
  }
}

// Both rewrites are exact: a window's gradient goes to its largest value, which is the pooled one.
void pool_before_relu(Rewriter& graph) {
  for (const NodeId pool : graph.nodes()) {
    if (!is_forward(graph, pool, Kind::largest)) continue;
    const ValueId value = graph[pool].inputs[0];
    const NodeId rectifier = graph.producer(value);
    const NodeId spread = gated_gradient(graph, pool);
    const bool sinks = graph.is(rectifier, Kind::rectifier) &&
                       graph.uses(value) == (spread != no_node ? 3 : 1) &&
                       graph.spec(graph[rectifier].inputs[0]) == graph.spec(value);
    const ValueId image = sinks ? graph[rectifier].inputs[0] : value;
    if (spread != no_node) {
      const NodeId gate = graph.only_reader(graph.output(spread));
      const ValueId gated =
          graph.insert(gate, graph[gate], {graph[spread].inputs[0], graph.output(pool)});
      graph.replace(gate, reading(graph[spread], {gated, image}));
      graph.erase(spread);
    }
    if (sinks) {
      const ValueId largest = graph.insert(pool, graph[pool], {image});
      graph.replace(pool, reading(graph[rectifier], {largest}));
      graph.erase(rectifier);
    }
  }
}

}  // namespace tandem::passes
