#include "tandem/graph/passes/rewriter.h"

#include "tandem/graph/internal/control_ops.h"
#include "tandem/graph/internal/tracer.h"
#include "tandem/runtime/internal/prepare.h"

namespace tandem::passes {

Rewriter::Rewriter(Graph& graph)
    : graph_(&graph),
      first_new_(static_cast<int>(graph.nodes.size())),
      values_(graph.values.size()) {
  for (const auto& constant : graph.constants) values_[constant.value].is_invariant = true;
  const auto note_exit = [&](ValueId value) {
    ++values_[value].uses;
    values_[value].is_exit = true;
  };
  std::ranges::for_each(graph.results, note_exit);
  for (const auto& capture : graph.variables) {
    values_[capture.initial].is_invariant = !capture.is_written();
    if (!capture.is_written()) continue;
    note_exit(capture.final);
    values_[capture.final].is_assigned = true;
  }
  for (NodeId id = 0; id < first_new_; ++id) {
    places_.push_back(2 * id);
    note_node(id);
  }
}

void Rewriter::finish() {
  const auto settle = [&](ValueId& value) {
    while (values_[value].replacement >= 0) value = values_[value].replacement;
  };
  std::ranges::for_each(graph_->results, settle);
  for (auto& capture : graph_->variables) settle(capture.final);
  if (!std::ranges::is_sorted(places_)) {
    std::vector<std::pair<int, NodeId>> order;
    order.reserve(places_.size());
    for (const int place : places_) order.emplace_back(place, order.size());
    std::ranges::sort(order);
    std::vector<Node> nodes;
    nodes.reserve(order.size());
    for (const auto& [place, id] : order) nodes.push_back(std::move(graph_->nodes[id]));
    graph_->nodes = std::move(nodes);
  }
  std::erase_if(graph_->nodes, [](const Node& node) { return node.op == nullptr; });
}

const Backend& Rewriter::backend() const {
  return backend_of(graph_->values.empty() ? cpu() : spec(0).device());
}

void Rewriter::note_read(NodeId id, int input) {
  Value& value = values_[(*this)[id].inputs[input]];
  ++value.uses;
  reads_.push_back({id, input, std::exchange(value.last_read, static_cast<int>(reads_.size()))});
}

void Rewriter::note_node(NodeId id) {
  const Node& node = (*this)[id];
  for (int input = 0; input < std::ssize(node.inputs); ++input) note_read(id, input);
  const bool is_fixed =
      std::ranges::all_of(node.inputs, [&](ValueId input) { return is_invariant(input); });
  for (const ValueId output : node.outputs) {
    values_[output].producer = id;
    values_[output].is_invariant = is_fixed;
  }
}

void Rewriter::for_each_read(ValueId value, const auto& visit) const {
  for (int link = values_[value].last_read; link >= 0; link = reads_[link].earlier) {
    const Read read = reads_[link];
    const std::vector<ValueId>& inputs = (*this)[read.node].inputs;
    if (read.input < std::ssize(inputs) && inputs[read.input] == value) visit(read);
  }
}

std::vector<NodeId> Rewriter::readers(ValueId value) const {
  std::vector<NodeId> found;
  for_each_read(value, [&](Read read) { found.push_back(read.node); });
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  return found;
}

NodeId Rewriter::only_reader(ValueId value) const {
  return uses(value) == 1 && !is_exit(value) ? readers(value)[0] : no_node;
}

void Rewriter::adopt_new_nodes(NodeId before) {
  values_.resize(graph_->values.size(),
                 {.is_invariant = true});  // If no node gives it, a constant.
  while (places_.size() < graph_->nodes.size()) {
    note_node(static_cast<NodeId>(places_.size()));
    places_.push_back((2 * before) - 1);
  }
}

void Rewriter::insert(NodeId before, Node node) {
  graph_->nodes.push_back(std::move(node));
  adopt_new_nodes(before);
}

ValueId Rewriter::insert(NodeId before, Node like, std::vector<ValueId> inputs) {
  const std::vector<Spec> specs = graph_->specs_of(inputs);
  like.inputs = std::move(inputs);
  like.outputs = {graph_->add_value(detail::output_specs({*like.op, specs, like.attrs})[0])};
  insert(before, std::move(like));
  return graph_->nodes.back().outputs[0];
}

ValueId Rewriter::insert(NodeId before, std::span<const ValueId> inputs,
                         const std::function<Tensor(const TensorList&)>& body) {
  detail::GraphTracer tracer(*graph_);
  tracer.scope = (*this)[before].scope;
  const DeviceScope beside(spec(inputs[0]).device());
  TensorList tensors;
  for (const ValueId input : inputs) tensors.push_back(tracer.tensor_of(input));
  const ValueId result = tracer.value_of(body(tensors));
  adopt_new_nodes(before);
  return result;
}

ValueId Rewriter::add_constant(const Tensor& tensor) {
  graph_->constants.push_back({graph_->add_value(tensor.spec()), tensor});
  values_.push_back({.is_invariant = true});
  return graph_->constants.back().value;
}

void Rewriter::replace(NodeId id, Node node) {
  if (node.outputs.empty()) node.outputs = (*this)[id].outputs;
  erase(id);
  graph_->nodes[id] = std::move(node);
  note_node(id);
}

void Rewriter::set_input(NodeId id, size_t input, ValueId value) {
  --values_[std::exchange(graph_->nodes[id].inputs[input], value)].uses;
  note_read(id, static_cast<int>(input));
}

void Rewriter::replace_reads(ValueId old, ValueId value, NodeId after) {
  for_each_read(old, [&](Read read) {
    if (read.node > after) set_input(read.node, read.input, value);
  });
}

void Rewriter::replace_uses(ValueId old, ValueId value) {
  replace_reads(old, value, no_node);
  values_[old].replacement = value;
  values_[value].uses += std::exchange(values_[old].uses, 0);
  values_[value].is_exit |= values_[old].is_exit;
  values_[value].is_assigned |= values_[old].is_assigned;
}

void Rewriter::erase(NodeId id) {
  Node& node = graph_->nodes[id];
  for (const ValueId input : node.inputs) --values_[input].uses;
  for (const ValueId output : node.outputs) {
    if (producer(output) == id) values_[output].producer = no_node;
  }
  node.op = nullptr;
  node.inputs.clear();
}

void Rewriter::erase_if_unused(NodeId id) {
  const auto is_used = [&](ValueId output) { return uses(output) != 0; };
  for (std::vector<NodeId> waiting{id}; !waiting.empty();) {
    id = waiting.back();
    waiting.pop_back();
    if (id == no_node || (*this)[id].op == nullptr) continue;
    const Node& node = (*this)[id];
    if (std::ranges::any_of(node.outputs, is_used) || detail::may_fail(node)) continue;
    for (const ValueId input : node.inputs) waiting.push_back(producer(input));
    erase(id);
  }
}

void Rewriter::move_after(NodeId id, NodeId anchor) { places_[id] = 2 * anchor; }

}  // namespace tandem::passes
