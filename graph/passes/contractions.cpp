// The passes that merge a matmul or convolution with the elementwise node that reads it.
#include <optional>

#include "tandem/graph/internal/tracer.h"
#include "tandem/graph/passes/analysis.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/internal/epilogue.h"
#include "tandem/ops/norm.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::passes {
namespace {

using detail::GraphTracer;

constexpr int64_t scale_and_shift = Epilogue::scale | Epilogue::shift;

// Offers each elementwise node, with each contraction that only it reads, to
// `absorb(contraction, reader, operand, tracer)`. If that changes the contraction and returns true,
// the contraction takes the reader's place and output.
template <class Absorb>
void merge_into_contractions(Graph& graph, const Absorb& absorb) {
  const std::vector<int> uses = use_counts(graph);
  std::vector<int> producers(graph.values.size(), -1);  // Of contractions' outputs only.
  GraphTracer tracer(graph);
  for (Node& node : take_nodes(graph)) {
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
  if (step.op != reader.op || (step.flag & scale_and_shift) != 0) return false;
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

// The weights stay as they are. Scaled, they could overflow where no result does.
void fold_batch_norm(Graph& graph) {
  std::vector<bool> invariant = invariant_values(graph);
  merge_into_contractions(graph, [&](Node& contraction, const Node& reader, size_t operand,
                                     GraphTracer& tracer) {
    const Spec output = graph.values[reader.outputs[0]];
    const bool is_centred = reader.op == &ops::normalise;
    if ((!is_centred && reader.op != &ops::multiply_add) || operand != 0 ||
        compute_dtype(output.dtype()) != output.dtype() ||
        (contraction.attrs[0] & ~Epilogue::bias) != 0)
      return false;
    invariant.resize(graph.values.size(), true);  // All that this pass has added.
    const auto is_fixed = [&](ValueId value) -> bool { return invariant[value]; };
    const auto suits = [&](ValueId value) {
      return is_fixed(value) && has_one_value_per_channel(graph, value, contraction);
    };
    if (!std::all_of(contraction.inputs.begin() + 1, contraction.inputs.end(), is_fixed) ||
        !std::all_of(reader.inputs.begin() + 1, reader.inputs.end(), suits)) {
      return false;
    }
    const auto listed = [&](ValueId value) { return contiguous(flatten(tracer.tensor_of(value))); };
    const DeviceScope beside(output.device());
    Tensor bias = contraction.inputs.size() > 2
                      ? listed(contraction.inputs[2])
                      : zeros({graph.values[reader.inputs[1]].numel()}, output.dtype());
    if (is_centred) bias -= listed(reader.inputs[1]);
    set_bias(contraction, bias, tracer);
    for (const ValueId values : std::span(reader.inputs).last(2))
      contraction.inputs.push_back(tracer.value_of(listed(values)));
    contraction.attrs[0] |= scale_and_shift;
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
