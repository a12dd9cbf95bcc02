// Batch norm as files often have it: a subtraction, a product and a sum.
#include "tandem/graph/passes/passes.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/fusion.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/norm.h"

namespace tandem::passes {
namespace {

struct ChannelStep {
  ValueId image, operand;
};

// What `value` is made from, if it is read once, and is `op` on an image and a value per channel.
std::optional<ChannelStep> channel_step(const Rewriter& graph, ValueId value, const Op& op) {
  const NodeId id = graph.producer(value);
  const Spec& result = graph.spec(value);
  if (id == no_node || graph[id].op != &op || graph.only_reader(value) == no_node ||
      result.rank() != 4 || result.dtype() != f32)
    return std::nullopt;
  for (size_t first = 0; first < (&op == &ops::subtract ? 1 : 2); ++first) {
    const ChannelStep step{graph[id].inputs[first], graph[id].inputs[1 - first]};
    if (graph.spec(step.image) == result && graph.spec(step.operand).dtype() == f32 &&
        detail::is_per_channel(graph.spec(step.operand), result, 1))
      return step;
  }
  return std::nullopt;
}

}  // namespace

// Both ops round after each step, so no bit changes.
void join_affine_steps(Rewriter& graph) {
  for (const NodeId id : graph.nodes()) {
    if (!graph.is(id, Kind::rectifier)) continue;
    const ValueId result = graph[id].inputs[0];
    const auto shift = channel_step(graph, result, ops::add);
    const auto scale = shift ? channel_step(graph, shift->image, ops::multiply) : std::nullopt;
    if (!shift || !scale) continue;
    const NodeId last = graph.producer(result);
    Node node{&ops::multiply_add,
              {},
              {scale->image, scale->operand, shift->operand},
              {},
              graph[last].scope};
    if (const auto centre = channel_step(graph, scale->image, ops::subtract)) {
      node.op = &ops::normalise;
      node.inputs = {centre->image, centre->operand, scale->operand, shift->operand};
    }
    const std::vector<Spec> specs = graph.graph().specs_of(node.inputs);
    if (node.op->shape({*node.op, specs, node.attrs})[0] != graph.spec(result)) continue;
    graph.replace(last, std::move(node));
    graph.erase_if_unused(graph.producer(shift->image));
  }
}

}  // namespace tandem::passes
