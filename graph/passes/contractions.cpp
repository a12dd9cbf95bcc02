// The passes that merge a matmul or convolution with the elementwise node that reads it.
#include <optional>

#include "tandem/graph/internal/tracer.h"
#include "tandem/graph/passes/analysis.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/internal/epilogue.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::passes {
namespace {

using detail::GraphTracer;

// Offers each elementwise node, with each contraction that only it reads, to
// `absorb(contraction, reader, operand, tracer)`. If that changes the contraction and returns true,
// the contraction takes the reader's place and output.
template <class Absorb>
void merge_into_contractions(Graph& graph, const Absorb& absorb) {
  const std::vector<int> uses = use_counts(graph);
  std::vector<int> producers(graph.values.size(), -1);  // Of contractions' outputs only.
  GraphTracer tracer(graph);
  for (Node& node : std::exchange(graph.nodes, {})) {
    // The last operand first: it is usually the newest, so the contraction moves least.
    for (size_t operand = node.op->elementwise ? node.inputs.size() : 0; operand-- > 0;) {
      const ValueId product = node.inputs[operand];
      if (producers[product] < 0 || uses[product] != 1 ||
          graph.values[product] != graph.values[node.outputs[0]])
        continue;
      Node contraction = graph.nodes[producers[product]];
      tracer.scope = contraction.scope;
      if (!absorb(contraction, node, operand, tracer)) continue;
      graph.nodes[producers[product]].op = nullptr;
      contraction.outputs = node.outputs;
      node = std::move(contraction);
      break;
    }
    if (node.op->contraction) producers[node.outputs[0]] = static_cast<int>(graph.nodes.size());
    graph.nodes.push_back(std::move(node));
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.op == nullptr; });
}

bool has_one_value_per_channel(const Graph& graph, ValueId operand, const Node& contraction) {
  const std::optional<detail::Contraction>& axes = contraction.op->contraction;
  return axes && is_per_channel(graph.values[operand], graph.values[contraction.outputs[0]], *axes);
}

// Whether `step` does what `reader` does to the contraction's output, which is its `operand`.
bool stands_for(const detail::EpilogueStep& step, const Graph& graph, const Node& contraction,
                const Node& reader, size_t operand) {
  using enum detail::EpilogueStep::Operand;
  if (step.op != reader.op) return false;
  if (step.operand == none) return true;
  const ValueId other = reader.inputs[1 - operand];
  if (step.operand == per_channel) return has_one_value_per_channel(graph, other, contraction);
  if (step.operand == number) return operand == 0 && graph.values[other].rank() == 0;
  return graph.values[other] == graph.values[reader.outputs[0]];
}

void set_bias(Node& contraction, const Tensor& bias, GraphTracer& tracer) {
  contraction.inputs.resize(2);
  contraction.inputs.push_back(tracer.value_of(contiguous(flatten(bias))));
  contraction.attrs[0] |= Epilogue::bias;
}

}  // namespace

void fold_batch_norm(Graph& graph) {
  std::vector<bool> invariant = invariant_values(graph);
  merge_into_contractions(
      graph, [&](Node& contraction, const Node& reader, size_t operand, GraphTracer& tracer) {
        const std::optional<detail::Contraction>& axes = contraction.op->contraction;
        if (!axes || reader.op != &ops::multiply_add || operand != 0 ||
            (contraction.attrs[0] & ~Epilogue::bias) != 0)
          return false;
        invariant.resize(graph.values.size(), true);  // All that this pass has added.
        const auto is_fixed = [&](ValueId value) -> bool { return invariant[value]; };
        const auto suits = [&](ValueId value) {
          return is_fixed(value) && has_one_value_per_channel(graph, value, contraction);
        };
        if (!std::all_of(contraction.inputs.begin() + 1, contraction.inputs.end(), is_fixed) ||
            !suits(reader.inputs[1]) || !suits(reader.inputs[2])) {
          return false;
        }
        const Tensor weight = tracer.tensor_of(contraction.inputs[1]);
        const int64_t channels = graph.values[reader.inputs[1]].numel();
        if (weight.size(axes->weight_channel_axis) != channels) return false;

        const Tensor scale = flatten(tracer.tensor_of(reader.inputs[1]));
        Tensor shift = flatten(tracer.tensor_of(reader.inputs[2]));
        if (contraction.inputs.size() > 2)
          shift = multiply_add(tracer.tensor_of(contraction.inputs[2]), scale, shift);
        Shape along_weight = Shape::filled(weight.rank(), 1);
        along_weight[resolve_axis("fold_batch_norm", axes->weight_channel_axis, weight.spec())] =
            channels;
        contraction.inputs[1] = tracer.value_of(weight * reshape(scale, along_weight));
        set_bias(contraction, shift, tracer);
        return true;
      });
}

void fuse_epilogues(Graph& graph) {
  const std::vector<bool> invariant = invariant_values(graph);
  merge_into_contractions(
      graph, [&](Node& contraction, const Node& reader, size_t operand, GraphTracer& tracer) {
        int64_t& flags = contraction.attrs[0];
        // An invariant product is better left in the prelude than run on every call.
        if (invariant[contraction.outputs[0]] != invariant[reader.outputs[0]]) return false;
        const auto step = std::ranges::find_if(detail::epilogue_steps, [&](const auto& later) {
          return later.flag > flags && stands_for(later, graph, contraction, reader, operand);
        });
        if (step == detail::epilogue_steps.end()) return false;
        if (step->flag == Epilogue::bias) {
          set_bias(contraction, tracer.tensor_of(reader.inputs[1 - operand]), tracer);
        } else if (reader.inputs.size() > 1) {
          contraction.inputs.push_back(reader.inputs[1 - operand]);
        }
        flags |= step->flag;
        return true;
      });
}

}  // namespace tandem::passes
