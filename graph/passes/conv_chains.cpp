// Joins convolutions whose large results would each be a trip through the shared cache or memory.
#include "tandem/graph/passes/passes.h"
#include "tandem/ops/conv.h"
#include "tandem/ops/internal/conv_chain.h"
#include "tandem/runtime/settings.h"

namespace tandem::passes {
namespace {

using detail::ConvChain;

// For each thread. A smaller result stays in its core's own cache anyway, and the lines and the
// weights of a chain must.
constexpr int64_t least_result_bytes = 256 << 10;
constexpr int64_t most_held_bytes = 384 << 10;
// Threads compute the lines at their borders twice, and a line is one small product.
constexpr int64_t least_lines = 12;
constexpr int64_t least_width = 24;

struct Member {
  ConvChain::Link link;
  int64_t packed_bytes;
};

std::optional<Member> as_member(const Rewriter& graph, NodeId id) {
  if (id == no_node) return std::nullopt;
  const Node& node = graph[id];
  if (node.op != &ops::conv2d || node.outputs.size() != 1 || graph.is_invariant(node.outputs[0]))
    return std::nullopt;
  const Spec& output = graph.spec(node.outputs[0]);
  if (output.shape()[3] < least_width ||
      output.shape()[0] * output.shape()[2] < least_lines * num_threads())
    return std::nullopt;
  ConvChain::Link link{node.attrs, graph.graph().specs_of(node.inputs), output};
  const std::optional<int64_t> bytes = link.packed_bytes();
  return bytes ? std::optional(Member{std::move(link), *bytes}) : std::nullopt;
}

// The convolution that alone reads this one's result, as its image, if that result is large.
NodeId next_of(const Rewriter& graph, NodeId id) {
  const ValueId result = graph.output(id);
  const NodeId reader = graph.only_reader(result);
  const bool follows = reader != no_node && graph[reader].op == &ops::conv2d &&
                       graph[reader].inputs[0] == result &&
                       graph.spec(result).bytes() >= least_result_bytes * num_threads();
  return follows ? reader : no_node;
}

void join(Rewriter& graph, std::span<const NodeId> ids, const ConvChain& chain, int64_t bytes) {
  std::vector<ValueId> weights;
  Node node{
      &ops::conv_chain, Attrs().with(chain), {graph[ids[0]].inputs[0]}, {}, graph[ids[0]].scope};
  for (const NodeId id : ids) weights.push_back(graph[id].inputs[1]);
  const Node pack{&ops::pack_chain, Attrs{bytes}.with(chain), {}, {}, node.scope};
  node.inputs.push_back(graph.insert(ids.back(), pack, weights));
  for (const NodeId id : ids)
    node.inputs.insert(node.inputs.end(), graph[id].inputs.begin() + 2, graph[id].inputs.end());
  for (const NodeId id : ids.first(ids.size() - 1)) graph.erase(id);
  graph.replace(ids.back(), std::move(node));
}

}  // namespace

void chain_convolutions(Rewriter& graph) {
  if (graph.backend().traits.has_queue) return;
  for (const NodeId first : graph.nodes()) {
    if (graph[first].op != &ops::conv2d || next_of(graph, first) == no_node) continue;
    std::vector<NodeId> ids;
    ConvChain chain;
    int64_t packed = 0;
    int64_t lines = 0;
    for (NodeId id = first; std::optional<Member> member = as_member(graph, id);
         id = next_of(graph, id)) {
      if (id != first) lines += member->link.window_bytes();
      if (packed + member->packed_bytes + lines > most_held_bytes) break;
      packed += member->packed_bytes;
      ids.push_back(id);
      chain.links.push_back(std::move(member->link));
    }
    if (ids.size() > 1) join(graph, ids, chain, packed);
  }
}

}  // namespace tandem::passes
