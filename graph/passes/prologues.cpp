// Batch norm and ReLU before a convolution. The kernel applies them to each block of pixels as it
// packs it, so their result is never stored, nor kept for the backward pass.
#include "tandem/graph/passes/passes.h"
#include "tandem/graph/passes/programs.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/norm.h"

namespace tandem::passes {
namespace {

// The reader with the members as its prologue, if the back end has such a kernel.
std::optional<Node> with_prologue(const Rewriter& graph, NodeId reader,
                                  std::span<const NodeId> members) {
  const std::vector<ValueId>& inputs = graph[reader].inputs;
  const ValueId image = graph[members[0]].inputs[0];
  const ValueId result = graph.output(members.back());
  if (!graph.is(reader, Kind::weighted_sum) || inputs[0] != result ||
      std::ranges::count(inputs, result) != 1 || graph.spec(image) != graph.spec(result) ||
      detail::Fusion::of(graph[reader].attrs, inputs.size()).prologue)
    return std::nullopt;
  Node node = with_steps(graph, reader, image, members, &detail::Fusion::prologue);
  node.inputs[0] = image;
  const std::vector<Spec> specs = graph.graph().specs_of(node.inputs);
  if (!graph.backend().takes_prologue({*node.op, specs, node.attrs})) return std::nullopt;
  return node;
}

void fuse_into_readers(Rewriter& graph, NodeId norm, NodeId rectifier) {
  const ValueId result = graph.output(rectifier);
  std::vector<NodeId> gates;
  std::map<NodeId, Node> convolutions;
  for (const NodeId reader : graph.readers(result)) {
    if (graph.is(reader, Kind::gate) && graph[reader].inputs[0] != result) {
      gates.push_back(reader);
    } else if (std::optional<Node> node =
                   with_prologue(graph, reader, std::array{norm, rectifier})) {
      convolutions.emplace(reader, std::move(*node));
    } else {
      return;
    }
  }
  if (convolutions.empty()) return;
  for (auto& [id, node] : convolutions) graph.replace(id, std::move(node));
  // A rectifier's input is positive where its result is.
  for (const NodeId gate : gates)
    graph.set_input(gate, 1, graph.insert(gate, graph[norm], graph[norm].inputs));
  graph.erase_if_unused(rectifier);
}

// If the node is `op` of an image and a fixed value for each channel: those two, in that order.
std::optional<std::array<ValueId, 2>> by_channel(const Rewriter& graph, NodeId id, const Op& op) {
  if (id == no_node || graph[id].op != &op) return std::nullopt;
  const Spec& output = graph.spec(graph.output(id));
  if (output.rank() != 4 || (output.dtype() != f32 && output.dtype() != f64)) return std::nullopt;
  for (int side = 0; side < (&op == &ops::subtract ? 1 : 2); ++side) {
    const ValueId image = graph[id].inputs[side];
    const ValueId values = graph[id].inputs[1 - side];
    if (graph.spec(image) == output && graph.spec(values).dtype() == output.dtype() &&
        graph.is_invariant(values) && detail::is_per_channel(graph.spec(values), output, 1))
      return std::array{image, values};
  }
  return std::nullopt;
}

}  // namespace

void join_affine(Rewriter& graph) {
  const auto only_source = [&](ValueId value) {
    return graph.uses(value) == 1 ? graph.producer(value) : no_node;
  };
  for (const NodeId id : graph.nodes()) {
    const auto shifted = by_channel(graph, id, ops::add);
    if (!shifted) continue;
    const NodeId product = only_source((*shifted)[0]);
    const auto scaled = by_channel(graph, product, ops::multiply);
    if (!scaled) continue;
    Node node{
        &ops::multiply_add, {}, {(*scaled)[0], (*scaled)[1], (*shifted)[1]}, {}, graph[id].scope};
    if (const auto centred = by_channel(graph, only_source((*scaled)[0]), ops::subtract)) {
      node.op = &ops::normalise;
      node.inputs = {(*centred)[0], (*centred)[1], (*scaled)[1], (*shifted)[1]};
    }
    graph.replace(id, std::move(node));
    graph.erase_if_unused(product);
  }
}

void fuse_prologues(Rewriter& graph) {
  for (const NodeId id : graph.nodes()) {
    const ValueId result = graph.output(id);
    if (!graph.is(id, Kind::rectifier) || graph.is_exit(result) || graph.is_invariant(result))
      continue;
    const ValueId normalised = graph[id].inputs[0];
    if (graph.is(graph.producer(normalised), Kind::affine) && graph.uses(normalised) == 1)
      fuse_into_readers(graph, graph.producer(normalised), id);
  }
}

}  // namespace tandem::passes
