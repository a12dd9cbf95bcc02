// On a device, a reduction takes in the pointwise node that feeds it, and those that work on its
// results. So what it reduces need not pass through memory, and few small launches are left.
#include <map>

#include "tandem/graph/internal/control_ops.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/graph/passes/programs.h"
#include "tandem/graph/passes/to_procedure.h"
#include "tandem/ops/internal/fused_reduction.h"
#include "tandem/ops/internal/primitives.h"

namespace tandem::passes {
namespace {

using detail::FusedReduction;
using detail::Program;

// How many kernels a node may pass on its way up to a reduction.
constexpr int most_passed = 8;

// The inputs that a node reduces, if it can take in others.
std::span<const ValueId> reduced_inputs(const Rewriter& graph, NodeId id) {
  const Node& node = graph[id];
  if (node.in_prelude || node.attrs.payload) return {};
  const int count = accelerator_of(graph.spec(0).device()).fusible_operands(*node.op);
  if (count == 0 || graph.spec(node.inputs[0]).numel() == 0) return {};
  return std::span(node.inputs).first(count);
}

bool can_join(const Node& node) {
  return node.op != nullptr && !node.in_prelude &&
         (is_fusible(node) || node.attrs.find<Program>() != nullptr);
}

// Appends a pointwise node. `values` has the program's value for some of the graph's, and gets the
// node's outputs. Another input is added to `inputs`, and loaded, with its index after `skipped`.
void append_node(const Rewriter& graph, const Node& node, Program& program,
                 std::map<ValueId, int>& values, std::vector<ValueId>& inputs, size_t skipped) {
  const Program own = program_of(graph.graph(), node);
  std::vector<int> placed;
  for (Program::Step step : own.steps) {
    for (int& operand : step.operands) operand = placed[operand];
    if (step.kind != Program::Kind::load) {
      placed.push_back(static_cast<int>(program.steps.size()));
      program.steps.push_back(std::move(step));
      continue;
    }
    const ValueId input = node.inputs[step.input];
    if (!values.contains(input)) {
      values[input] = program.load(static_cast<int>(skipped + inputs.size()), step.dtype);
      inputs.push_back(input);
    }
    placed.push_back(values[input]);
  }
  for (size_t i = 0; i < own.outputs.size(); ++i) values[node.outputs[i]] = placed[own.outputs[i]];
}

// Unless a library only has to add, an epilogue is a launch of its own anyway. As a node, it can
// join the reduction that reads it.
void detach_epilogue(Rewriter& graph, NodeId id) {
  Node product = graph[id];
  const auto* fusion = product.attrs.find<detail::Fusion>();
  if (fusion == nullptr || !fusion->epilogue || fusion->prologue || product.in_prelude) return;
  Program program = *fusion->epilogue;
  const Spec& output = graph.spec(product.outputs[0]);
  const auto is_library_step = [](const Program::Step& step) {
    return step.kind != Program::Kind::op || step.op == &ops::add;
  };
  if (product.outputs.size() != 1 || program.layout != output ||
      graph.spec(product.inputs[0]).dtype() != output.dtype() ||
      std::ranges::all_of(program.steps, is_library_step))
    return;
  Node after{.op = &ops::fused, .inputs = {-1}, .scope = product.scope};
  size_t own_inputs = product.inputs.size();  // The epilogue's come after them.
  for (Program::Step& step : program.steps) {
    if (step.kind != Program::Kind::load || step.input == 0) continue;
    own_inputs = std::min<size_t>(own_inputs, step.input);
    after.inputs.push_back(product.inputs[step.input]);
    step.input = static_cast<int>(after.inputs.size()) - 1;
  }
  after.attrs = no_attrs.with(std::move(program));
  product.inputs.resize(own_inputs);
  product.attrs = Attrs(product.attrs.words());
  after.inputs[0] = graph.insert(id, product, product.inputs);
  graph.replace(id, std::move(after));
}

void detach_epilogues(Rewriter& graph) {
  for (const NodeId id : graph.nodes()) {
    const std::span<const ValueId> inputs = reduced_inputs(graph, id);
    if (!inputs.empty() && graph.producer(inputs[0]) != no_node)
      detach_epilogue(graph, graph.producer(inputs[0]));
  }
}

// Neither costs a call anything, and then neither stands in another node's way.
void run_views_and_prelude_early(Rewriter& graph) {
  std::vector<NodeId> places(graph.graph().nodes.size());
  for (const NodeId id : graph.nodes()) {
    const Node& node = graph[id];
    if (node.in_prelude) {
      places[id] = no_node;
    } else if (node.op->view != nullptr) {
      const NodeId source = graph.producer(node.inputs[0]);
      places[id] = source == no_node ? no_node : places[source];
    } else {
      places[id] = id;
    }
    graph.move_after(id, places[id]);
  }
}

// One reduction, and the nodes that join it. They all run in one of their places.
class ReductionGroup {
 public:
  ReductionGroup(Rewriter& graph, NodeId reduction)
      : graph_(&graph),
        reduction_(reduction),
        place_(reduction),
        call_{graph[reduction].op,
              graph[reduction].attrs,
              {graph.spec(graph[reduction].inputs[0])},
              {}} {
    take_operands();
    take_followers();
  }

  void fuse() {
    Rewriter& graph = *graph_;
    if (feeder_ == no_node && followers_.empty()) return;
    Node fused{.op = &ops::fused,
               .inputs = inputs_,
               .outputs = graph[reduction_].outputs,
               .scope = graph[reduction_].scope};
    std::vector<NodeId> members = followers_;
    members.push_back(reduction_);
    if (feeder_ != no_node) members.push_back(feeder_);
    for (const NodeId member : members) graph.erase(member);
    const auto keep_outputs = [&](NodeId member, Program& program, std::map<ValueId, int>& values) {
      for (const ValueId output : graph[member].outputs) {
        if (graph.uses(output) == 0) continue;
        fused.outputs.push_back(output);
        program.outputs.push_back(values[output]);
      }
    };
    if (feeder_ != no_node) keep_outputs(feeder_, call_.before, before_values_);
    for (const NodeId follower : followers_) keep_outputs(follower, after_, after_values_);
    if (!after_.outputs.empty()) call_.after = std::move(after_);
    fused.attrs = no_attrs.with(std::move(call_));
    graph.replace(place_, std::move(fused));
  }

 private:
  void take_operands() {
    const Rewriter& graph = *graph_;
    const std::span<const ValueId> reduced = reduced_inputs(graph, reduction_);
    for (const ValueId input : reduced) {
      if (feeder_ == no_node && find_place_with(graph.producer(input)))
        feeder_ = graph.producer(input);
    }
    if (feeder_ != no_node) {
      call_.before.layout = graph.spec(graph.output(feeder_));
      append_node(graph, graph[feeder_], call_.before, before_values_, inputs_, 0);
    }
    for (size_t i = 0; const ValueId input : graph[reduction_].inputs) {
      if (i++ < reduced.size() && before_values_.contains(input)) {
        call_.operands.push_back(before_values_[input]);
        continue;
      }
      call_.operands.push_back(
          call_.before.load(static_cast<int>(inputs_.size()), graph.spec(input).dtype()));
      inputs_.push_back(input);
    }
  }

  // The reduction goes up to its feeder if it can, and else the feeder comes down.
  bool find_place_with(NodeId feeder) {
    const Rewriter& graph = *graph_;
    if (feeder == no_node || !can_join(graph[feeder])) return false;
    const std::vector<ValueId>& operands = graph[reduction_].inputs;
    const std::vector<ValueId>& outputs = graph[feeder].outputs;
    const auto is_from_feeder = [&](ValueId value) { return graph.producer(value) == feeder; };
    // A Variable's update stays apart, to run in place.
    if (graph[feeder].inputs.size() + outputs.size() + operands.size() >
            FusedReduction::most_accesses ||
        std::ranges::any_of(outputs, [&](ValueId output) { return graph.is_assigned(output); }) ||
        std::ranges::any_of(std::span(operands).subspan(reduced_inputs(graph, reduction_).size()),
                            is_from_feeder))
      return false;
    if (std::ranges::all_of(operands, [&](ValueId x) { return graph.producer(x) <= feeder; })) {
      place_ = feeder;
      return true;
    }
    return std::ranges::all_of(outputs, [&](ValueId output) {
      return std::ranges::all_of(graph.readers(output),
                                 [&](NodeId reader) { return reader >= reduction_; });
    });
  }

  void take_followers() {
    const Rewriter& graph = *graph_;
    const std::vector<ValueId>& results = graph[reduction_].outputs;
    after_.layout = graph.spec(results[0]);
    for (int i = 0; i < std::ssize(results); ++i)
      after_values_[results[i]] = after_.load(i, graph.spec(results[i]).dtype());
    size_t loads = results.size();
    size_t outputs = 0;
    std::vector<NodeId> passed;
    const auto count = static_cast<NodeId>(graph.graph().nodes.size());
    for (NodeId id = place_ + 1; id < count && std::ssize(passed) <= most_passed; ++id) {
      const Node& node = graph[id];
      if (id == reduction_ || node.op == nullptr || node.op->view != nullptr) continue;
      if (std::max(loads + node.inputs.size(), outputs + node.outputs.size()) >
              FusedReduction::most_accesses + results.size() ||
          !can_follow(node, passed)) {
        passed.push_back(id);
        continue;
      }
      followers_.push_back(id);
      append_node(graph, node, after_, after_values_, inputs_, results.size());
      loads = after_.loaded_inputs().size();
      outputs += node.outputs.size();
    }
  }

  bool can_follow(const Node& node, std::span<const NodeId> passed) const {
    const Rewriter& graph = *graph_;
    const auto is_own = [&](ValueId value) {
      const NodeId source = graph.producer(value);
      return source == reduction_ || std::ranges::count(followers_, source) != 0;
    };
    const auto is_ready = [&](ValueId value) {
      const NodeId source = graph.producer(value);
      return is_own(value) || (source < place_ && (source != feeder_ || source == no_node));
    };
    if (!can_join(node) || !are_laid_out_alike(graph.spec(node.outputs[0]), after_.layout) ||
        std::ranges::none_of(node.inputs, is_own) || !std::ranges::all_of(node.inputs, is_ready))
      return false;
    // To run in place, an update must stay behind the checks, and the readers of the old value.
    const auto blocks_update = [&](NodeId other) {
      return detail::may_fail(graph[other]) ||
             std::ranges::any_of(graph[other].inputs, [&](ValueId read) {
               const ValueId whole = whole_of(read);
               return graph.producer(whole) == no_node && !graph.is_invariant(whole) &&
                      std::ranges::count(node.inputs, whole) != 0;
             });
    };
    return std::ranges::none_of(node.outputs, [&](ValueId x) { return graph.is_assigned(x); }) ||
           std::ranges::none_of(passed, blocks_update);
  }

  ValueId whole_of(ValueId value) const {
    for (NodeId source = graph_->producer(value);
         source != no_node && (*graph_)[source].op->view != nullptr;
         source = graph_->producer(value))
      value = (*graph_)[source].inputs[0];
    return value;
  }

  Rewriter* graph_;
  NodeId reduction_, place_;
  NodeId feeder_ = no_node;
  std::vector<NodeId> followers_;
  FusedReduction call_;
  Program after_;
  std::vector<ValueId> inputs_;
  std::map<ValueId, int> before_values_, after_values_;
};

}  // namespace

void fuse_reductions(Graph& graph) {
  if (graph.values.empty() || graph.values[0].device().is_cpu()) return;
  for (Node& node : graph.nodes) detail::edit_bodies(node, fuse_reductions);
  run(graph, detach_epilogues);
  run(graph, run_views_and_prelude_early);
  run(graph, [](Rewriter& edited) {
    for (const NodeId id : edited.nodes()) {
      if (!reduced_inputs(edited, id).empty()) ReductionGroup(edited, id).fuse();
    }
  });
}

}  // namespace tandem::passes
