#include "tandem/graph/internal/backward_graphs.h"

#include "tandem/graph/internal/traced_call.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/ops/create.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem::detail {
namespace {

// What a value is computed from. A node takes the last of its inputs' kinds.
enum class Origin : uint8_t { no_gradient, absent_gradient, given_gradient };

Tensor zeros_as(const Spec& spec) {
  return make_view(full_like(Spec(spec.dtype(), {memory_extent(spec)}, spec.device()), 0), spec, 0);
}

// A backward pass is linear, so what comes from absent gradients alone is zero, and need not run.
Graph without_absent_gradients(Graph graph, const Flags& is_given) {
  std::vector<Origin> origins(graph.values.size());
  const size_t first = graph.arguments.size() - is_given.size();
  for (size_t i = 0; i < is_given.size(); ++i) {
    origins[graph.arguments[first + i]] =
        is_given[i] != 0 ? Origin::given_gradient : Origin::absent_gradient;
  }
  const auto is_absent = [&](ValueId value) { return origins[value] == Origin::absent_gradient; };
  const auto replace_if_absent = [&](ValueId& value) {
    if (!is_absent(value)) return;
    const Spec spec = graph.values[value];
    value = graph.add_value(spec);
    graph.constants.push_back({value, zeros_as(spec)});
  };
  for (Node& node : std::exchange(graph.nodes, {})) {
    Origin origin = Origin::no_gradient;
    for (const ValueId input : node.inputs) origin = std::max(origin, origins[input]);
    for (const ValueId output : node.outputs) origins[output] = origin;
    if (origin == Origin::absent_gradient) continue;
    std::ranges::for_each(node.inputs, replace_if_absent);
    graph.nodes.push_back(std::move(node));
  }
  for (ValueId& result : graph.results) {
    if (result != TracedCall::no_gradient && is_absent(result)) result = TracedCall::no_gradient;
  }
  std::erase_if(graph.arguments, is_absent);
  return graph;
}

}  // namespace

std::shared_ptr<const BackwardGraphs::Compiled> BackwardGraphs::compiled_for(const Use& use) {
  {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(compiled_, use, &decltype(compiled_)::value_type::first);
    if (found != compiled_.end()) return found->second;
  }
  const auto compiled = std::make_shared<Compiled>();
  Graph graph = without_absent_gradients(graph_, use.is_given);
  const std::vector<ValueId> all = std::exchange(graph.results, {});
  for (size_t i = 0; i < all.size(); ++i) {
    if (use.wanted[i] == 0 || all[i] == TracedCall::no_gradient) continue;
    graph.results.push_back(all[i]);
    compiled->positions.push_back(i);
  }
  passes::run(graph, passes::remove_dead_code);
  compiled->executable = std::make_shared<const Executable>(std::move(graph), options_);
  const std::scoped_lock lock(mutex_);
  if (compiled_.size() == options_.max_traces) compiled_.erase(compiled_.begin());
  return compiled_.emplace_back(use, compiled).second;
}

TensorList BackwardGraphs::run(TensorSpan saved, std::span<const Tensor> upstreams,
                               const Flags& wanted) {
  const std::span<const ValueId> arguments = std::span(graph_.arguments).last(upstreams.size());
  TensorList operands;
  operands.reserve(saved.size() + upstreams.size());
  operands.assign(saved.begin(), saved.end());
  Flags is_given(upstreams.size());
  for (size_t i = 0; i < upstreams.size(); ++i) {
    if (!upstreams[i].defined()) continue;
    is_given[i] = 1;
    operands.push_back(with_memory_order(upstreams[i], graph_.values[arguments[i]].memory_order()));
  }
  const std::shared_ptr<const Compiled> compiled =
      compiled_for({std::move(is_given), wanted, context.settings, float_mode()});
  TensorList found;
  found.reserve(compiled->positions.size());
  compiled->executable->run(operands, found);
  TensorList gradients(wanted.size());
  for (size_t i = 0; i < found.size(); ++i) gradients[compiled->positions[i]] = std::move(found[i]);
  return gradients;
}

}  // namespace tandem::detail
