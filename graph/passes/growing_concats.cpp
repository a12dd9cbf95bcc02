// A chain of concats that each append to the one before copies a quadratic amount. Here the first
// makes room for all, the others write only their new pieces, and each result is a slice of that.
#include <map>

#include "tandem/graph/passes/passes.h"
#include "tandem/ops/create.h"
#include "tandem/ops/join.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::passes {
namespace {

constexpr int channels = 1;

// With fewer concats, making room costs as much as the copies.
constexpr size_t shortest_chain = 3;

// For each concat's output that is in a chain, the chain's last output.
std::map<ValueId, ValueId> find_chains(const Rewriter& graph) {
  std::vector<int> slice_reads(graph.graph().values.size());
  for (const Node& node : graph.graph().nodes) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.op->elementwise ||
          (node.op->reads_slice != nullptr && node.op->reads_slice(node.attrs, i)))
        ++slice_reads[node.inputs[i]];
    }
  }
  std::map<ValueId, std::vector<ValueId>> chains;  // By their last output so far.
  for (const Node& node : graph.graph().nodes) {
    if (node.op != &ops::concat || node.attrs[0] != channels || node.in_prelude) continue;
    const ValueId before = node.inputs[0];
    const Spec& whole = graph.spec(node.outputs[0]);
    const Spec& start = graph.spec(before);
    if (whole.numel() == 0 || whole.shape()[channels] == 1) continue;
    std::vector<ValueId>& chain = chains[node.outputs[0]];
    if (chains.contains(before) && graph.uses(before) - slice_reads[before] == 1 &&
        whole != start && whole.dense(whole.dtype(), start.shape()) == start) {
      chain = std::move(chains.extract(before).mapped());
    }
    chain.push_back(node.outputs[0]);
  }
  std::map<ValueId, ValueId> ends;
  for (const auto& [end, chain] : chains) {
    if (chain.size() < shortest_chain) continue;
    for (const ValueId link : chain) ends[link] = end;
  }
  return ends;
}

}  // namespace

// Readers take their slice from the newest form of the whole. So each older form is dead when the
// next piece arrives, and is updated in place.
void grow_concats_in_place(Rewriter& graph) {
  if (!graph.backend().traits.is_channels_last) return;
  const std::map<ValueId, ValueId> ends = find_chains(graph);
  std::map<ValueId, ValueId> wholes;  // By the chain's last output.
  const auto width = [&](ValueId value) { return graph.spec(value).shape()[channels]; };
  for (const NodeId id : graph.nodes()) {
    const ValueId output = graph.output(id);
    if (!ends.contains(output)) {
      for (size_t i = 0; i < graph[id].inputs.size(); ++i) {
        const ValueId input = graph[id].inputs[i];
        if (!ends.contains(input)) continue;
        const auto part = [&](const TensorList& x) {
          return slice(x[0], channels, 0, width(input));
        };
        graph.set_input(id, i, graph.insert(id, std::array{wholes.at(ends.at(input))}, part));
      }
      continue;
    }
    const ValueId end = ends.at(output);
    const auto make_room = [&](TensorList pieces) {
      Shape room = graph.spec(end).shape();
      room[channels] -= width(output);
      pieces.push_back(broadcast_to(zeros({}, pieces[0].dtype()), room));
      return concat(pieces, channels);
    };
    const auto append = [begin = width(graph[id].inputs[0])](const TensorList& x) {
      Tensor whole = x[0];
      for (int64_t at = begin; const Tensor& piece : std::span(x).subspan(1)) {
        whole = apply(ops::assign_slice, {whole, tensor(at), piece}, {channels});
        at += piece.size(channels);
      }
      return whole;
    };
    std::vector<ValueId> inputs = graph[id].inputs;
    const bool has_room = wholes.contains(end);
    if (has_room) inputs[0] = wholes[end];
    wholes[end] = has_room ? graph.insert(id, inputs, append) : graph.insert(id, inputs, make_room);
    graph.erase(id);
    if (output == end) graph.replace_uses(end, wholes[end]);
  }
}

}  // namespace tandem::passes
