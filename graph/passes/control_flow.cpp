// The rewrites that reach across the edge of a loop or a branch.
#include <map>

#include "tandem/graph/internal/control_ops.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::passes {
namespace {

using detail::Bodies;
using detail::bodies_of;
using detail::ControlInputs;
using detail::ScanAttrs;
using Mask = std::vector<bool>;

bool is_test(const Node& node, size_t body) { return node.op == &ops::while_loop && body == 0; }

struct Liveness {
  Mask arguments, outputs;
};

Liveness liveness_of(const Graph& graph, const Node& node, Mask outputs);

// By value.
Mask live_values(const Graph& body, const Mask& results) {
  Mask is_live(body.values.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i]) is_live[body.results[i]] = true;
  }
  for (const Node& node : body.nodes | std::views::reverse) {
    Mask outputs;
    for (const ValueId output : node.outputs) outputs.push_back(is_live[output]);
    if (std::ranges::count(outputs, true) == 0 && !detail::may_fail(node)) continue;
    Mask inputs;
    if (!bodies_of(node.attrs).empty()) inputs = liveness_of(body, node, outputs).arguments;
    inputs.insert(inputs.begin(), node.inputs.size() - inputs.size(), true);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i]) is_live[node.inputs[i]] = true;
    }
  }
  return is_live;
}

// A carry is live if its last value is used, or if a later step needs it.
Liveness liveness_of(const Graph& graph, const Node& node, Mask outputs) {
  const std::span<const Graph> bodies = bodies_of(node.attrs);
  const size_t carries = ControlInputs::of(*node.op, node.attrs).carries;
  Liveness live{Mask(bodies[0].arguments.size()), std::move(outputs)};
  for (Mask before; before != live.outputs;) {
    before = live.outputs;
    for (size_t i = 0; i < bodies.size(); ++i) {
      const Mask values = live_values(bodies[i], is_test(node, i) ? Mask{true} : before);
      for (size_t k = 0; k < live.arguments.size(); ++k) {
        if (values[bodies[i].arguments[k]]) live.arguments[k] = true;
      }
    }
    for (size_t k = 0; k < carries; ++k)
      live.arguments[k] = live.outputs[k] = live.arguments[k] || live.outputs[k];
    if (before != live.outputs) continue;
    // A kernel runs only if it has an element to give.
    std::optional<size_t> kept;
    for (size_t k = 0; k < node.outputs.size(); ++k) {
      if (graph.values[node.outputs[k]].numel() != 0 && (!kept || live.outputs[k])) kept = k;
    }
    if (kept) live.outputs[*kept] = true;
  }
  return live;
}

// The mask is for the last of the values.
void keep_only(std::vector<ValueId>& values, const Mask& mask) {
  const size_t first = values.size() - mask.size();
  size_t kept = first;
  for (size_t i = 0; i < mask.size(); ++i) {
    if (mask[i]) values[kept++] = values[first + i];
  }
  values.resize(kept);
}

// Each value that leaves a body keeps its id there, as a new argument.
class Hoisting {
 public:
  Hoisting(Rewriter& graph, NodeId id)
      : graph_(&graph),
        id_(id),
        node_(graph[id]),
        counts_(ControlInputs::of(*node_.op, node_.attrs)),
        bodies_(bodies_of(node_.attrs).begin(), bodies_of(node_.attrs).end()) {}

  void run() {
    for (Graph& body : bodies_) passes::run(body, hoist_invariants);
    for (size_t i = 0; i < counts_.carries; ++i) {
      if (bodies_.back().results[i] == bodies_.back().arguments[i]) capture_carry(i);
    }
    for (size_t i = 0; i < bodies_.size() && node_.op != &ops::cond; ++i) hoist_from(i);
    node_.attrs = node_.attrs.with(Bodies{std::move(bodies_)});
    graph_->replace(id_, std::move(node_));
  }

 private:
  void add_capture(ValueId outer) {
    node_.inputs.push_back(outer);
    for (Graph& body : bodies_) body.arguments.push_back(body.add_value(graph_->spec(outer)));
  }

  // The carry stays, with nothing to read it. If it began as a constant, the bodies get that.
  void capture_carry(size_t carry) {
    const Spec spec = graph_->spec(node_.outputs[carry]);
    ValueId outer = node_.inputs[carry];
    if (graph_->spec(outer) != spec)
      outer = graph_->insert(id_, {&ops::copy, spec.memory_order()}, {outer});
    graph_->replace_uses(node_.outputs[carry], outer);
    const std::vector<Graph::Constant>& constants = graph_->graph().constants;
    const auto constant = std::ranges::find(constants, outer, &Graph::Constant::value);
    if (constant == constants.end()) add_capture(outer);
    for (Graph& body : bodies_) {
      if (constant == constants.end()) {
        std::swap(body.arguments[carry], body.arguments.back());
      } else {
        body.constants.push_back(
            {std::exchange(body.arguments[carry], body.add_value(spec)), constant->tensor});
      }
    }
    bodies_.back().results[carry] = bodies_.back().arguments[carry];
  }

  void hoist_from(size_t index) {
    Graph& body = bodies_[index];
    Graph& outside = graph_->graph();
    std::map<ValueId, ValueId> outer;  // Of the invariant values.
    for (size_t i = counts_.carries + counts_.sequences; i < body.arguments.size(); ++i)
      outer[body.arguments[i]] = node_.inputs[i];
    std::map<ValueId, Tensor> constants;
    for (const auto& [value, tensor] : body.constants) constants[value] = tensor;
    const auto is_invariant = [&](ValueId value) {
      return outer.contains(value) || constants.contains(value);
    };
    const bool surely_runs =
        node_.op == &ops::scan ? node_.attrs.as<ScanAttrs>().length > 0 : is_test(node_, index);
    for (Node& node : std::exchange(body.nodes, {})) {
      const bool moves = std::ranges::all_of(node.inputs, is_invariant) &&
                         (surely_runs || detail::always_ends_well(node));
      // A view costs nothing, and tells more in the body than its spec would.
      if (!moves || node.op->view != nullptr) body.nodes.push_back(node);
      if (!moves) continue;
      for (ValueId& input : node.inputs) {
        if (!outer.contains(input)) {
          outer[input] = outside.add_value(body.values[input]);
          outside.constants.push_back({outer[input], constants[input]});
        }
        input = outer[input];
      }
      for (ValueId& output : node.outputs) {
        const ValueId own = std::exchange(output, outside.add_value(body.values[output]));
        outer[own] = output;
        if (node.op->view != nullptr) continue;
        add_capture(output);
        body.arguments.back() = own;
      }
      graph_->insert(id_, std::move(node));
    }
  }

  Rewriter* graph_;
  NodeId id_;
  Node node_;
  ControlInputs counts_;
  std::vector<Graph> bodies_;
};

}  // namespace

void remove_dead_operands(Rewriter& graph, NodeId id) {
  if (bodies_of(graph[id].attrs).empty()) return;
  Node node = graph[id];
  Mask is_used;
  for (const ValueId output : node.outputs) is_used.push_back(graph.uses(output) != 0);
  const Liveness live = liveness_of(graph.graph(), node, std::move(is_used));
  if (node.op == &ops::scan) {
    auto attrs = node.attrs.as<ScanAttrs>();
    const auto sequences = live.arguments.begin() + attrs.carries;
    attrs.carries = std::count(live.arguments.begin(), sequences, true);
    attrs.sequences = std::count(sequences, sequences + attrs.sequences, true);
    Attrs words = Attrs::of(attrs);
    words.payload = node.attrs.payload;
    node.attrs = std::move(words);
  }
  size_t index = 0;
  detail::edit_bodies(node, [&](Graph& body) {
    if (!is_test(node, index++)) keep_only(body.results, live.outputs);
    run(body, remove_dead_code);
    keep_only(body.arguments, live.arguments);
  });
  keep_only(node.inputs, live.arguments);
  keep_only(node.outputs, live.outputs);
  graph.replace(id, std::move(node));
}

void hoist_invariants(Rewriter& graph) {
  for (const NodeId id : graph.nodes()) {
    if (!bodies_of(graph[id].attrs).empty()) Hoisting(graph, id).run();
  }
}

}  // namespace tandem::passes
