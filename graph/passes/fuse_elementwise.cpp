// One sweep builds the groups. A group is open until a node outside it reads one of its values, and
// it runs in the place of its last member. So every outside reader comes after it: no cycle forms.
#include <map>

#include "tandem/graph/passes/analysis.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/ops/internal/fused.h"

namespace tandem::passes {
namespace {

// With these bounds a group's tiles fit in L1.
constexpr size_t max_steps = 32;
constexpr size_t max_inputs = 28;
constexpr int no_group = -1;

struct Group {
  std::vector<int> members;  // Node indices, each after those it reads.
  std::vector<ValueId> inputs;
  bool is_open = true;
};

void add_unique(std::vector<ValueId>& values, ValueId value) {
  if (std::ranges::find(values, value) == values.end()) values.push_back(value);
}

class Grouping {
 public:
  explicit Grouping(const Graph& graph) : graph_(&graph), group_of_(graph.values.size(), no_group) {
    for (int index = 0; index < std::ssize(graph.nodes); ++index) {
      const Node& node = graph.nodes[index];
      if (node.op->elementwise && !node.op->may_fail && !node.in_prelude) place(index);
      for (const ValueId input : node.inputs) {
        if (group_of_[input] != no_group && group_of_[input] != group_of_[node.outputs[0]])
          groups_[group_of_[input]].is_open = false;
      }
    }
  }

  /// Null for a node that stays as it is.
  const Group* group_of(const Node& node) const {
    const int group = group_of_[node.outputs[0]];
    return group == no_group || groups_[group].members.size() == 1 ? nullptr : &groups_[group];
  }

 private:
  const Spec& spec_of(int node) const { return graph_->values[graph_->nodes[node].outputs[0]]; }

  // The node joins the first producer's group that can take it, and later ones merge into that.
  void place(int index) {
    const Node& node = graph_->nodes[index];
    int own = no_group;
    for (const ValueId input : node.inputs) {
      const int group = group_of_[input];
      if (group == no_group || group == own || !fits(index, own, group)) continue;
      if (own == no_group) {
        own = group;
      } else {
        merge(group, own);
      }
    }
    if (own == no_group) {
      own = static_cast<int>(groups_.size());
      groups_.emplace_back();
    }
    for (const ValueId input : node.inputs) {
      if (group_of_[input] != own) add_unique(groups_[own].inputs, input);
    }
    groups_[own].members.push_back(index);
    group_of_[node.outputs[0]] = own;
  }

  bool fits(int index, int own, int other) const {
    const Group& group = groups_[other];
    const Spec& layout = spec_of(group.members[0]);
    const size_t own_steps = own == no_group ? 0 : groups_[own].members.size();
    const size_t own_inputs = own == no_group ? 0 : groups_[own].inputs.size();
    return group.is_open && layout.shape() == spec_of(index).shape() &&
           layout.strides() == spec_of(index).strides() &&
           own_steps + group.members.size() < max_steps &&
           own_inputs + group.inputs.size() + graph_->nodes[index].inputs.size() <= max_inputs;
  }

  void merge(int from, int into) {
    const Group merged = std::exchange(groups_[from], {});
    for (const int member : merged.members) {
      groups_[into].members.push_back(member);
      group_of_[graph_->nodes[member].outputs[0]] = into;
    }
    for (const ValueId input : merged.inputs) add_unique(groups_[into].inputs, input);
  }

  const Graph* graph_;
  std::vector<int> group_of_;  // By value.
  std::vector<Group> groups_;
};

Node fused_node(const Graph& graph, const Group& group, std::vector<int>& uses) {
  const Node& last = graph.nodes[group.members.back()];
  const auto program = std::make_shared<Program>();
  program->inputs = static_cast<int>(group.inputs.size());
  program->layout = graph.values[last.outputs[0]];
  std::map<ValueId, int> numbers;
  for (const ValueId input : group.inputs) numbers.emplace(input, numbers.size());
  for (const int member : group.members) {
    const Node& node = graph.nodes[member];
    Program::Step step{node.op, {}, graph.values[node.outputs[0]].dtype()};
    for (const ValueId input : node.inputs) {
      step.operands.push_back(numbers.at(input));
      if (step.operands.back() >= program->inputs) --uses[input];
    }
    program->steps.push_back(std::move(step));
    numbers.emplace(node.outputs[0], numbers.size());
  }

  Node fused{&ops::fused, Attrs::of(FusedAttrs{program.get()}), group.inputs, {}, last.scope, false,
             program};
  for (const int member : group.members) {
    const ValueId value = graph.nodes[member].outputs[0];
    if (uses[value] == 0 && member != group.members.back()) continue;
    fused.outputs.push_back(value);
    program->outputs.push_back(numbers.at(value));
  }
  return fused;
}

}  // namespace

void fuse_elementwise(Graph& graph) {
  const Grouping grouping(graph);
  std::vector<int> uses = use_counts(graph);
  std::vector<Node> nodes;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Group* group = grouping.group_of(graph.nodes[index]);
    if (group == nullptr) {
      nodes.push_back(std::move(graph.nodes[index]));
    } else if (index == group->members.back()) {
      nodes.push_back(fused_node(graph, *group, uses));
    }
  }
  graph.nodes = std::move(nodes);
}

}  // namespace tandem::passes
