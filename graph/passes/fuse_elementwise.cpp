// One sweep builds the groups. A group is open until a node outside it reads one of its values, and
// it runs in the place of its last member. So every outside reader comes after it: no cycle forms.
#include <set>

#include "tandem/graph/passes/passes.h"
#include "tandem/graph/passes/programs.h"

namespace tandem::passes {
namespace {

struct Group {
  std::vector<NodeId> members;  // Each after those it reads.
  std::set<ValueId> inputs;
  bool is_open = true;
};

// Whether a node, whose own group is `own` so far, can take in another.
bool fits(const Rewriter& graph, NodeId id, const Group& own, const Group& other) {
  return other.is_open &&
         are_laid_out_alike(graph.spec(graph.output(other.members[0])),
                            graph.spec(graph.output(id))) &&
         own.members.size() + other.members.size() < max_fused_steps &&
         own.inputs.size() + other.inputs.size() + graph[id].inputs.size() <=
             detail::max_fused_inputs;
}

// By their last members. Each node begins one, and takes in those of its producers that fit.
std::vector<Group> find_groups(const Rewriter& graph) {
  std::vector<Group> groups(graph.graph().nodes.size());
  std::vector<NodeId> group_of(graph.graph().values.size(), no_node);
  for (const NodeId id : graph.nodes()) {
    Group& own = groups[id];
    const bool joins = is_fusible(graph[id]);
    for (const ValueId input : graph[id].inputs) {
      const NodeId other = group_of[input];
      if (!joins || other == no_node || other == id || !fits(graph, id, own, groups[other]))
        continue;
      Group taken = std::exchange(groups[other], {});
      for (const NodeId member : taken.members) group_of[graph.output(member)] = id;
      own.members.insert(own.members.end(), taken.members.begin(), taken.members.end());
      own.inputs.merge(taken.inputs);
    }
    for (const ValueId input : graph[id].inputs) {
      if (group_of[input] == id) continue;
      if (group_of[input] != no_node) groups[group_of[input]].is_open = false;
      if (joins) own.inputs.insert(input);
    }
    if (!joins) continue;
    own.members.push_back(id);
    group_of[graph.output(id)] = id;
  }
  return groups;
}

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
  for (const Group& group : find_groups(graph)) {
    if (group.members.size() > 1) fuse(graph, group.members);
  }
}

}  // namespace tandem::passes
