// One sweep builds the groups. A group is open until a node outside it reads one of its values, and
// it runs in the place of its last member. So every outside reader comes after it: no cycle forms.
#include "tandem/graph/passes/passes.h"
#include "tandem/graph/passes/programs.h"

namespace tandem::passes {
namespace {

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
      if (is_fusible(node)) place(index);
      for (const ValueId input : node.inputs) {
        if (group_of_[input] != no_group && group_of_[input] != group_of_[node.outputs[0]])
          groups_[group_of_[input]].is_open = false;
      }
    }
  }

  const std::vector<Group>& groups() const { return groups_; }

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
    const size_t own_steps = own == no_group ? 0 : groups_[own].members.size();
    const size_t own_inputs = own == no_group ? 0 : groups_[own].inputs.size();
    return group.is_open && are_laid_out_alike(spec_of(group.members[0]), spec_of(index)) &&
           own_steps + group.members.size() < max_fused_steps &&
           own_inputs + group.inputs.size() + graph_->nodes[index].inputs.size() <=
               detail::max_fused_inputs;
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

// A value is an output if it has more uses than the group's.
void fuse(Rewriter& graph, std::span<const NodeId> members) {
  const NodeId last = members.back();
  detail::Program program{graph.spec(graph.output(last))};
  Node fused{.op = &ops::fused, .scope = graph[last].scope};
  std::map<ValueId, int> steps;
  append_steps(graph, members, program, steps, fused.inputs);
  for (const NodeId member : members) graph.erase(member);
  for (const NodeId member : members) {
    if (graph.uses(graph.output(member)) == 0 && member != last) continue;
    fused.outputs.push_back(graph.output(member));
    program.outputs.push_back(steps[graph.output(member)]);
  }
  fused.attrs = no_attrs.with(std::move(program));
  graph.replace(last, std::move(fused));
}

}  // namespace

void fuse_elementwise(Rewriter& graph) {
  const Grouping grouping(graph.graph());
  for (const Group& group : grouping.groups()) {
    if (group.members.size() > 1) fuse(graph, group.members);
  }
}

}  // namespace tandem::passes
