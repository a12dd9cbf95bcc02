#include "tandem/graph/graph.h"
#include "tandem/graph/internal/control_ops.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/prepare.h"

namespace tandem {
namespace {

class Verifier {
 public:
  explicit Verifier(const Graph& graph) : graph_(&graph), states_(graph.values.size()) {}

  void define(ValueId value, bool suits_prelude) {
    if (!exists(value) || states_[value] != State::undefined)
      fail("verify: value {} is defined twice, or does not exist", value);
    states_[value] = suits_prelude ? State::settled : State::changing;
  }

  void define(ValueId value, const Spec& spec, const char* by, bool suits_prelude) {
    define(value, suits_prelude);
    if (graph_->values[value] != spec) {
      fail("verify: {} gives {} with strides {}, but value {} is {} with strides {}", by, spec,
           spec.strides(), value, graph_->values[value], graph_->values[value].strides());
    }
  }

  const Spec& use(ValueId value, const char* by) const {
    if (!exists(value) || states_[value] == State::undefined)
      fail("verify: {} reads value {} before it is defined", by, value);
    return graph_->values[value];
  }

  void check(const Node& node) {
    inputs_.clear();
    for (const ValueId input : node.inputs) {
      inputs_.push_back(use(input, node.op->name));
      if (node.in_prelude && states_[input] != State::settled)
        fail("verify: {} is in the prelude, but reads value {}, which is not", node.op->name,
             input);
    }
    const std::vector<Spec> outputs = detail::output_specs({*node.op, inputs_, node.attrs});
    if (outputs.size() != node.outputs.size()) {
      fail("verify: {} gives {} outputs, but its node has {}", node.op->name, outputs.size(),
           node.outputs.size());
    }
    for (size_t i = 0; i < outputs.size(); ++i)
      define(node.outputs[i], outputs[i], node.op->name, node.in_prelude);
  }

 private:
  enum class State : uint8_t { undefined, changing, settled };

  bool exists(ValueId value) const { return value >= 0 && value < std::ssize(states_); }

  const Graph* graph_;
  std::vector<State> states_;
  std::vector<Spec> inputs_;
};

}  // namespace

void verify(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    for (const Graph& body : detail::bodies_of(node.attrs)) {
      if (!body.variables.empty() || std::ranges::any_of(body.nodes, &Node::in_prelude))
        fail("verify: a body of {} has Variables or a prelude", node.op->name);
      verify(body);
    }
  }
  detail::verify_outline(graph);
}

void detail::verify_outline(const Graph& graph) {
  // A graph on a device takes a copy of a Variable that is on the CPU.
  const auto placed = [&](const Graph::Capture& capture) {
    return capture.variable.spec().on(graph.values.at(capture.initial).device());
  };
  Verifier verifier(graph);
  for (const ValueId argument : graph.arguments) verifier.define(argument, false);
  for (const auto& capture : graph.variables)
    verifier.define(capture.initial, placed(capture), "a Variable", !capture.is_written());
  for (const auto& constant : graph.constants)
    verifier.define(constant.value, constant.tensor.spec(), "a constant", true);
  for (const Node& node : graph.nodes) verifier.check(node);
  for (const ValueId result : graph.results) verifier.use(result, "a result");
  for (const auto& capture : graph.variables) {
    if (verifier.use(capture.final, "an assign") != placed(capture)) {
      fail("verify: value {} is not laid out like its Variable, {}", capture.final,
           capture.variable.spec());
    }
  }
}

}  // namespace tandem
