// A chain of concats that each append to the one before copies a quadratic amount. Here the first
// makes room for all, the others write only their new pieces, and each stage is a slice of that.
#include <map>

#include "tandem/graph/internal/tracer.h"
#include "tandem/graph/passes/analysis.h"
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
std::map<ValueId, ValueId> find_chains(const Graph& graph) {
  std::vector<int> dense_reads = use_counts(graph);
  for (const Node& node : graph.nodes) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.op->elementwise ||
          (node.op->reads_slice != nullptr && node.op->reads_slice(node.attrs, i)))
        --dense_reads[node.inputs[i]];
    }
  }
  std::map<ValueId, std::vector<ValueId>> chains;  // By their last output so far.
  for (const Node& node : graph.nodes) {
    if (node.op != &ops::concat || node.attrs[0] != channels || node.in_prelude) continue;
    const Spec& whole = graph.values[node.outputs[0]];
    const Spec& start = graph.values[node.inputs[0]];
    if (!whole.device().is_cpu() || whole.numel() == 0 || whole.shape()[channels] == 1) continue;
    std::vector<ValueId>& chain = chains[node.outputs[0]];
    if (chains.contains(node.inputs[0]) && dense_reads[node.inputs[0]] == 1 && whole != start &&
        whole.dense(whole.dtype(), start.shape()) == start) {
      chain = std::move(chains.extract(node.inputs[0]).mapped());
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
void grow_concats_in_place(Graph& graph) {
  const std::map<ValueId, ValueId> ends = find_chains(graph);
  if (ends.empty()) return;
  const DeviceScope on_host(cpu());
  detail::GraphTracer tracer(graph);
  std::map<ValueId, Tensor> wholes;  // By the chain's last output.
  const auto width = [&](ValueId value) { return graph.values[value].shape()[channels]; };
  for (Node& node : take_nodes(graph)) {
    tracer.scope = node.scope;
    const auto link = ends.find(node.outputs[0]);
    if (link == ends.end()) {
      for (ValueId& input : node.inputs) {
        if (const auto read = ends.find(input); read != ends.end())
          input = tracer.value_of(slice(wholes.at(read->second), channels, 0, width(input)));
      }
      graph.nodes.push_back(std::move(node));
      continue;
    }
    const auto [output, end] = *link;
    Tensor& whole = wholes[end];
    if (!whole.defined()) {
      TensorList pieces;
      for (const ValueId input : node.inputs) pieces.push_back(tracer.tensor_of(input));
      Shape room = graph.values[end].shape();
      room[channels] -= width(output);
      pieces.push_back(broadcast_to(zeros({}, pieces[0].dtype()), room));
      whole = concat(pieces, channels);
      continue;
    }
    int64_t begin = width(node.inputs[0]);
    for (const ValueId piece : std::span(node.inputs).subspan(1)) {
      whole = apply(ops::assign_slice, {whole, tensor(begin), tracer.tensor_of(piece)}, {channels});
      begin += width(piece);
    }
    if (output == end) {
      graph.nodes.back().outputs = {end};
      whole = tracer.tensor_of(end);
    }
  }
}

}  // namespace tandem::passes
