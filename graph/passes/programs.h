// Turning elementwise nodes into the steps of a Program.
#pragma once

#include <map>

#include "tandem/graph/passes/rewriter.h"
#include "tandem/ops/internal/fusion.h"

namespace tandem::passes {

/// With no more steps than this, a program's tiles fit in L1.
inline constexpr size_t max_fused_steps = 32;

inline bool is_fusible(const Node& node) {
  return node.op->elementwise && !node.op->may_fail && !node.in_prelude &&
         node.inputs.size() <= detail::max_arity;
}

/// Values of one program have one shape and memory order, in any dtypes.
inline bool are_laid_out_alike(const Spec& a, const Spec& b) {
  return a.shape() == b.shape() && a.strides() == b.strides();
}

/// Appends the members, each of which follows those that it reads. `steps` has the program's value
/// for each of the graph's; any other that they read is added to `inputs`, and loaded.
inline void append_steps(const Rewriter& graph, std::span<const NodeId> members,
                         detail::Program& program, std::map<ValueId, int>& steps,
                         std::vector<ValueId>& inputs) {
  for (const NodeId member : members) {
    std::vector<int> operands;
    for (const ValueId input : graph[member].inputs) {
      if (!steps.contains(input)) {
        steps[input] = program.load(static_cast<int>(inputs.size()), graph.spec(input).dtype());
        inputs.push_back(input);
      }
      operands.push_back(steps[input]);
    }
    const ValueId output = graph.output(member);
    steps[output] = program.apply(*graph[member].op, operands, graph.spec(output).dtype());
  }
}

/// A copy of a contraction's node, with no outputs, that runs the members too: as more of its
/// prologue or its epilogue, from `start` on.
inline Node with_steps(const Rewriter& graph, NodeId contraction, ValueId start,
                       std::span<const NodeId> members,
                       std::optional<detail::Program> detail::Fusion::* part) {
  Node node = graph[contraction];
  detail::Fusion fusion = detail::Fusion::of(node.attrs, node.inputs.size());
  detail::Program program = (fusion.*part).value_or(detail::Program::identity(graph.spec(start)));
  std::map<ValueId, int> steps{{start, program.outputs[0]}};
  append_steps(graph, members, program, steps, node.inputs);
  program.outputs = {steps[graph.output(members.back())]};
  fusion.*part = std::move(program);
  node.attrs = node.attrs.with(std::move(fusion));
  node.outputs.clear();
  return node;
}

}  // namespace tandem::passes
