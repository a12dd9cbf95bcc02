// The passes that spare an image's per-channel sums their own pass over memory.
#include <map>

#include "tandem/graph/passes/passes.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/internal/fusion.h"
#include "tandem/ops/join.h"
#include "tandem/ops/norm.h"
#include "tandem/ops/reduce.h"

namespace tandem::passes {
namespace {

// Fewer are summed again sooner than their moments are copied.
constexpr int64_t least_shared_elements = 1 << 14;

// The outputs of `channel_moments`, by its input and attributes.
using KnownMoments = std::map<Key, std::vector<ValueId>>;

// The pieces of a concat of channels, if each is laid out as the whole is.
std::vector<ValueId> pieces_of(const Rewriter& graph, ValueId image) {
  const NodeId id = graph.producer(image);
  if (id == no_node || graph[id].op != &ops::concat || graph[id].attrs[0] != 1) return {};
  const Spec& whole = graph.spec(image);
  const auto is_alike = [&](ValueId piece) {
    const Spec& spec = graph.spec(piece);
    return spec.numel() != 0 && whole.dense(whole.dtype(), spec.shape()) == spec;
  };
  // With one channel, the whole would not tell where the channels lie.
  return std::ranges::all_of(graph[id].inputs, is_alike) && whole.shape()[1] > 1
             ? graph[id].inputs
             : std::vector<ValueId>();
}

std::vector<ValueId> moments_of(Rewriter& graph, KnownMoments& known, NodeId like, ValueId piece) {
  std::vector<ValueId>& moments = known[Key(piece, graph[like].attrs.words())];
  if (!moments.empty()) return moments;
  Node node = graph[like];
  const Spec spec(graph.spec(node.outputs[0]).dtype(), {graph.spec(piece).shape()[1]});
  node.inputs = {piece};
  for (ValueId& output : node.outputs) output = graph.graph().add_value(spec);
  moments = node.outputs;
  graph.insert(like, std::move(node));
  return moments;
}

bool reduces_to_channels(const Node& node) {
  constexpr int64_t all_but_channels = 0b1101;
  return node.op == &ops::channel_moments || node.op == &ops::channel_sums ||
         (node.op == &ops::sum && node.attrs.as<ReduceAttrs>().mask == all_but_channels);
}

// The f32 convolution whose output this node could reduce as it is written.
NodeId convolution_before(const Rewriter& graph, NodeId id) {
  const Node& node = graph[id];
  const NodeId source = graph.producer(node.inputs[0]);
  if (!graph.is(source, Kind::weighted_sum)) return no_node;
  const Node& convolution = graph[source];
  const auto is_f32 = [&](ValueId value) { return graph.spec(value).dtype() == f32; };
  const auto is_ready = [&](ValueId value) { return graph.producer(value) < source; };
  const bool suits = convolution.op->traits.channel_axis && !convolution.in_prelude &&
                     convolution.outputs.size() == 1 && graph.spec(node.inputs[0]).numel() != 0 &&
                     convolution.inputs.size() + node.inputs.size() <= detail::max_fused_inputs &&
                     std::ranges::all_of(std::span(convolution.inputs).first(2), is_f32) &&
                     std::ranges::all_of(node.inputs, is_f32) &&
                     std::ranges::all_of(std::span(node.inputs).subspan(1), is_ready);
  return suits ? source : no_node;
}

}  // namespace

void share_statistics(Rewriter& graph) {
  if (!graph.backend().traits.is_channels_last) return;
  KnownMoments known;
  for (const NodeId id : graph.nodes()) {
    if (graph[id].op != &ops::channel_moments) continue;
    const auto key = [&](ValueId image) { return Key(image, graph[id].attrs.words()); };
    const ValueId image = graph[id].inputs[0];
    const std::vector<ValueId> pieces = pieces_of(graph, image);
    std::vector<ValueId> results = graph[id].outputs;
    const auto is_spared = [&](ValueId piece) {
      return graph.spec(piece).numel() >= least_shared_elements && known.contains(key(piece));
    };
    if (std::ranges::none_of(pieces, is_spared)) {
      known.try_emplace(key(image), results);
      continue;
    }
    for (size_t i = 0; i < results.size(); ++i) {
      std::vector<ValueId> parts;
      parts.reserve(pieces.size());
      for (const ValueId piece : pieces) parts.push_back(moments_of(graph, known, id, piece)[i]);
      results[i] = graph.insert(id, parts, [](const TensorList& x) { return concat(x, 0); });
      graph.replace_uses(graph[id].outputs[i], results[i]);
    }
    known.try_emplace(key(image), results);
    graph.erase(id);
  }
}

void fuse_statistics(Rewriter& graph) {
  if (!graph.backend().traits.is_channels_last) return;
  for (const NodeId id : graph.nodes()) {
    const NodeId source = reduces_to_channels(graph[id]) ? convolution_before(graph, id) : no_node;
    if (source == no_node) continue;
    const Node reduction = graph[id];
    Node node = graph[source];
    detail::Fusion fusion = detail::Fusion::of(node.attrs, node.inputs.size());
    fusion.reduction = {reduction.op, reduction.attrs, node.inputs.size()};
    node.attrs = node.attrs.with(std::move(fusion));
    node.inputs.insert(node.inputs.end(), reduction.inputs.begin() + 1, reduction.inputs.end());
    node.outputs.insert(node.outputs.end(), reduction.outputs.begin(), reduction.outputs.end());
    graph.erase(id);
    graph.replace(source, std::move(node));
  }
}

}  // namespace tandem::passes
