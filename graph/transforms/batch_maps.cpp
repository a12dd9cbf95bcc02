// Replaces each map by its batched body. A map's gradient carries sums, which become reductions.
#include "tandem/graph/internal/batching.h"
#include "tandem/graph/internal/control_call.h"
#include "tandem/graph/passes/rewriter.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::detail {
namespace {

using passes::no_node;
using passes::NodeId;

class Map {
 public:
  explicit Map(const Node& node)
      : attrs_(node.attrs.as<ScanAttrs>()), body_(bodies_of(node.attrs)[0]), uses_(body_) {
    std::vector<bool> is_item(body_.arguments.size());
    std::fill_n(is_item.begin() + attrs_.carries, attrs_.sequences, true);
    variation_ = variation_in(body_, is_item);
  }

  bool can_be_batched() const {
    for (int64_t carry = 0; carry < attrs_.carries; ++carry) {
      if (!terms_of(carry)) return false;
    }
    return can_batch(body_, variation_);
  }

  /// Undefined ones if a sum's terms would be too large to hold at once.
  TensorList outputs(const TensorList& inputs) const {
    const BatchedBody batched(body_, inputs, variation_, attrs_.length);
    TensorList outputs;
    for (int64_t carry = 0; carry < attrs_.carries; ++carry) {
      Tensor& total = outputs.emplace_back(inputs[carry]);
      for (const ValueId term : terms_of(carry).value_or(std::vector<ValueId>())) {
        const Tensor terms = sum_of(batched, term);
        if (!terms.defined()) return {};
        total = cast(total + terms, total.dtype());
      }
    }
    for (const ValueId y : std::span(body_.results).subspan(attrs_.carries))
      outputs.push_back(batched.stacked(y));
    return outputs;
  }

 private:
  static constexpr int64_t most_stacked_bytes = int64_t{256} << 20;

  // What a step adds to the carry, if it does nothing else with it.
  std::optional<std::vector<ValueId>> terms_of(int64_t carry) const {
    std::vector<ValueId> terms;
    ValueId total = body_.arguments[carry];
    if (!is_float(body_.values[total].dtype())) return std::nullopt;
    while (total != body_.results[carry]) {
      const NodeId reader = uses_.only_reader(total);
      if (reader == no_node) return std::nullopt;
      const Node& node = uses_[reader];
      if (node.op == &ops::add) {
        terms.push_back(node.inputs[node.inputs[0] == total ? 1 : 0]);
      } else if (node.op != &ops::copy) {
        return std::nullopt;
      }
      if (body_.values[node.outputs[0]].shape() != body_.values[total].shape()) return std::nullopt;
      total = node.outputs[0];
    }
    return uses_.uses(total) == 1 ? std::optional(terms) : std::nullopt;
  }

  Tensor sum_of(const BatchedBody& batched, ValueId term) const {
    if (const NodeId producer = uses_.producer(term); producer != no_node) {
      const Node& node = uses_[producer];
      if (node.op == &ops::transpose) {
        const Tensor terms = sum_of(batched, node.inputs[0]);
        return terms.defined() ? transpose(terms, node.attrs.dims()) : terms;
      }
      if (Tensor terms = batched.summed(node); terms.defined()) return terms;
    }
    if (body_.values[term].bytes() > most_stacked_bytes / attrs_.length) return {};
    return sum(batched.stacked(term), 0);
  }

  ScanAttrs attrs_;
  Graph body_;
  passes::Rewriter uses_;  // It only reads.
  Variation variation_;
};

}  // namespace

bool has_map(const Node& node) {
  return (node.op == &ops::scan && node.attrs.as<ScanAttrs>().is_map != 0) ||
         std::ranges::any_of(bodies_of(node.attrs), [](const Graph& body) {
           return std::ranges::any_of(body.nodes, has_map);
         });
}

void batch_maps(Graph& graph) {
  GraphTracer tracer(graph);
  std::map<ValueId, ValueId> replacements;
  const auto replace = [&](ValueId& value) {
    if (const auto found = replacements.find(value); found != replacements.end())
      value = found->second;
  };
  for (Node& node : std::exchange(graph.nodes, {})) {
    std::ranges::for_each(node.inputs, replace);
    if (has_map(node)) edit_bodies(node, batch_maps);
    TensorList outputs;
    if (node.op == &ops::scan && node.attrs.as<ScanAttrs>().is_map != 0) {
      const DeviceScope beside(graph.values[node.outputs[0]].device());
      tracer.scope = node.scope;
      TensorList inputs;
      for (const ValueId input : node.inputs) inputs.push_back(tracer.tensor_of(input));
      if (const Map map(node); map.can_be_batched()) outputs = map.outputs(inputs);
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Dims order = graph.values[node.outputs[i]].memory_order();
      replacements[node.outputs[i]] = tracer.value_of(with_memory_order(outputs[i], order));
    }
    if (outputs.empty()) graph.nodes.push_back(std::move(node));
  }
  std::ranges::for_each(graph.results, replace);
  for (Graph::Capture& capture : graph.variables) replace(capture.final);
}

}  // namespace tandem::detail
