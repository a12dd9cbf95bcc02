#include "tandem/graph/internal/traced_call.h"

#include <cstring>

#include "tandem/autodiff/internal/recording.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {
namespace {

bool has_same_bits(const Tensor& a, const Tensor& b) {
  return a.spec() == b.spec() && std::memcmp(contiguous(a.to(cpu())).data(),
                                             contiguous(b.to(cpu())).data(), a.spec().bytes()) == 0;
}

bool is_same_node(const Node& a, const Node& b) {
  return a.op == b.op && a.attrs == b.attrs && a.inputs == b.inputs;
}

bool is_same_capture(const Graph::Capture& a, const Graph::Capture& b) {
  return a.variable.id() == b.variable.id() && a.final == b.final;
}

}  // namespace

TracedCall::TracedCall(FlatFunction function, const Flat& arguments, bool is_taped) {
  for (const Tensor& argument : arguments.tensors)
    is_tracked.push_back(detail::is_tracked(argument.impl().id));
  GraphTracer tracer(graph);
  tracer.arguments = arguments.tensors;
  std::optional<Tape> tape;
  if (is_taped) tape.emplace();
  Flat placeholders = arguments;
  for (size_t i = 0; i < arguments.tensors.size(); ++i) {
    graph.arguments.push_back(graph.add_value(arguments.tensors[i].spec()));
    placeholders.tensors[i] = tracer.tensor_of(graph.arguments[i]);
    if (tape && is_tracked[i]) tape->watch(placeholders.tensors[i]);
  }

  result_structure = function(placeholders);

  for (const Tensor& result : result_structure.tensors)
    graph.results.push_back(tracer.value_of(result));
  result_count = graph.results.size();
  has_backward = tape && trace_backward(tracer, *tape, placeholders);
  if (tape && !has_backward) graph = backward = {};
  result_structure.tensors.clear();
  arguments_read = std::move(tracer.arguments_read);
  switches_read = std::move(tracer.switches_read);
  switches_written = std::move(tracer.switches_written);
  captured_tensors = std::move(tracer.captured_tensors);
}

// Traces the gradient onto the end of `graph`, then cuts it off as a graph of its own.
bool TracedCall::trace_backward(GraphTracer& tracer, Tape& tape, const Flat& placeholders) {
  const auto forward_nodes = std::ssize(graph.nodes);
  trainable = tape.watched_variables();
  std::vector<GradientSource> sources(trainable.begin(), trainable.end());
  for (size_t i = 0; i < is_tracked.size(); ++i) {
    if (is_tracked[i]) sources.emplace_back(placeholders.tensors[i]);
  }
  std::vector<ValueId> upstream_values;
  TensorList upstreams;
  for (const Tensor& result : result_structure.tensors) {
    upstream_values.push_back(graph.add_value(result.spec().dense()));
    upstreams.push_back(tracer.tensor_of(upstream_values.back()));
  }
  const std::vector<Graph::Capture> captures = graph.variables;
  try {
    for (const Tensor& gradient : tape.vjp(result_structure.tensors, upstreams, sources))
      backward.results.push_back(tracer.value_of(gradient));
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error&) {
    return false;  // Op by op, it throws only if that gradient is asked for.
  }
  for (size_t i = 0; i < graph.variables.size(); ++i) {
    if (graph.variables[i].final !=
        (i < captures.size() ? captures[i].final : graph.variables[i].initial))
      return false;
  }

  backward.values = graph.values;
  backward.constants = graph.constants;
  backward.nodes.assign(graph.nodes.begin() + forward_nodes, graph.nodes.end());
  graph.nodes.resize(forward_nodes);
  std::vector<bool> is_available(graph.values.size());
  for (const auto& constant : backward.constants) is_available[constant.value] = true;
  for (const ValueId upstream : upstream_values) is_available[upstream] = true;
  const auto require = [&](ValueId value) {
    if (is_available[value]) return;
    is_available[value] = true;
    graph.results.push_back(value);
    backward.arguments.push_back(value);
  };
  for (const Node& node : backward.nodes) {
    std::ranges::for_each(node.inputs, require);
    for (const ValueId output : node.outputs) is_available[output] = true;
  }
  std::ranges::for_each(backward.results, require);
  backward.arguments.insert(backward.arguments.end(), upstream_values.begin(),
                            upstream_values.end());
  return true;
}

bool TracedCall::has_values_read(const Flat& arguments) const {
  const NoGrad no_grad;
  return std::ranges::all_of(arguments_read, [&](const auto& read) {
    return has_same_bits(read.second, arguments.tensors[read.first]);
  });
}

std::string TracedCall::change_in(const TracedCall& later) const {
  const NoGrad no_grad;
  for (const auto& [before, now] :
       {std::pair(&graph, &later.graph), std::pair(&backward, &later.backward)}) {
    for (size_t i = 0; i < std::min(before->constants.size(), now->constants.size()); ++i) {
      const Tensor& was = before->constants[i].tensor;
      const Tensor& is = now->constants[i].tensor;
      if (!has_same_bits(was, is))
        return fmt::format("a constant was {} and is {}", to_string(was), to_string(is));
    }
    if (!std::ranges::equal(before->variables, now->variables, is_same_capture))
      return "it reads or writes other Variables";
    if (!std::ranges::equal(before->nodes, now->nodes, is_same_node) ||
        before->results != now->results)
      return "it runs other ops, or gives them other operands";
  }
  return result_structure.items == later.result_structure.items
             ? ""
             : "it returns other numbers or lists";
}

Graph trace_graph(FlatFunction function, const Flat& arguments) {
  return TracedCall(function, arguments, false).graph;
}

}  // namespace tandem::detail
