// Resolves a document's names, and lays the branches of each If out in line.
#include <fmt/ranges.h>

#include <ranges>
#include <unordered_map>

#include "tandem/models/onnx/internal/plan.h"

namespace tandem::onnx_format {
namespace {

class Linker {
 public:
  explicit Linker(const Document& document) : unsupported_(document.unsupported) {
    plan_.opset = document.opset;
    for (const Node& node : document.nodes) survey(node);
    if (!unsupported_.empty())
      fail("uses what Tandem does not support: {}",
           fmt::format("{}", fmt::join(unsupported_, ", ")));
    add_initializers(document);
    for (int64_t index = 0; const OnnxValue& input : document.inputs) {
      const size_t id = input.has_default ? find(input.name) : define(input.name);
      if (id == 0) fail("is damaged: an input has no name");
      plan_.values[id].input = index++;
    }
    plan_.results = add_nodes(document, 0);
  }

  Plan finish() && { return std::move(plan_); }

 private:
  void survey(const Node& node) {
    find_operator(node, plan_.opset, unsupported_);
    for (const auto& [name, attribute] : node.attributes) {
      if (const auto* body = std::get_if<Subgraph>(&attribute)) {
        for (const Node& inner : (*body)->nodes) survey(inner);
      }
    }
  }

  Step step_for(Node node, size_t branch) {
    const Operator* op = find_operator(node, plan_.opset, unsupported_);
    if (op == nullptr) fail("is damaged: it imports no opset of ONNX's own");
    return {.node = std::move(node), .op = op, .branch = branch};
  }

  void bind(const std::string& name, size_t id) {
    if (!scopes_.back().emplace(name, id).second) fail("is damaged: it defines '{}' twice", name);
  }

  size_t define(const std::string& name) {
    if (name.empty()) return 0;
    bind(name, plan_.values.size());
    plan_.values.push_back({name});
    return plan_.values.size() - 1;
  }

  size_t find(const std::string& name) const {
    if (name.empty()) return 0;
    for (const auto& scope : std::views::reverse(scopes_)) {
      if (const auto found = scope.find(name); found != scope.end()) return found->second;
    }
    fail("is damaged: it uses '{}' before defining it", name);
  }

  void add_initializers(const Document& graph) {
    for (const auto& [name, tensor] : graph.initializers) {
      if (name.empty()) continue;
      Value& value = plan_.values[define(name)];
      value.stored = tensor;
      value.is_weight = is_float(tensor.dtype()) && tensor.rank() > 0;
    }
  }

  // Gives the graph's outputs.
  std::vector<size_t> add_nodes(const Document& graph, size_t branch) {
    for (const Node& node : graph.nodes) {
      if (node.is_safeguard && !node.inputs.empty() && node.outputs.size() == 1) {
        bind(node.outputs[0], find(node.inputs.back()));
        continue;
      }
      Step step = step_for(node, branch);
      for (const std::string& name : node.inputs) step.inputs.push_back(find(name));
      if (node.op == "If") {
        add_branches(std::move(step));
        continue;
      }
      for (const std::string& name : node.outputs) step.outputs.push_back(define(name));
      if (!settle_early(step)) plan_.steps.push_back(std::move(step));
    }
    std::vector<size_t> outputs;
    for (const OnnxValue& output : graph.outputs) {
      if (outputs.emplace_back(find(output.name)) == 0) fail("is damaged: an output has no name");
    }
    return outputs;
  }

  // Each branch ends by copying its outputs to the If's.
  void add_branches(Step choice) {
    const Node node = choice.node;
    const size_t first_output = plan_.values.size();
    for (const std::string& name : node.outputs) plan_.values.push_back({name});
    size_t branch = choice.opens = plan_.branches;
    plan_.branches += 2;
    choice.node.attributes.clear();
    plan_.steps.push_back(std::move(choice));
    for (const char* side : {"then_branch", "else_branch"}) {
      const auto found = node.attributes.find(side);
      const Subgraph* body =
          found != node.attributes.end() ? std::get_if<Subgraph>(&found->second) : nullptr;
      if (body == nullptr || (*body)->outputs.size() != node.outputs.size())
        fail("is damaged: the If node '{}' has no {} that gives its outputs", node.name, side);
      scopes_.emplace_back();
      add_initializers(**body);
      for (size_t id = first_output; const size_t output : add_nodes(**body, branch)) {
        Step& copy =
            plan_.steps.emplace_back(step_for({"Identity", node.name, {}, {}, {}}, branch));
        copy.inputs = {output};
        copy.outputs = {id++};
      }
      scopes_.pop_back();
      ++branch;
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!node.outputs[i].empty()) bind(node.outputs[i], first_output + i);
    }
  }

  // PyTorch's older exporter stores weights that happen to be equal once, and copies them with
  // Identity nodes. They must train apart.
  bool settle_early(const Step& step) {
    if (step.outputs.size() != 1 || step.outputs[0] == 0) return false;
    Value& output = plan_.values[step.outputs[0]];
    if (step.node.op == "Constant") {
      const DeviceScope on_host(cpu());
      try {
        output.stored = step.op->run({step.node, plan_.opset, {}, {}, false, false})[0];
      } catch (const Error& error) {
        fail("is damaged: in the Constant '{}', {}", output.name, error.what());
      }
    } else if (step.node.op == "Identity" && step.inputs.size() == 1 && step.branch == 0 &&
               plan_.values[step.inputs[0]].stored.defined()) {
      // It also transposes a layer's weight anew for each call, and then names it like this.
      plan_.values[step.inputs[0]].may_be_copy |= output.name.starts_with("onnx::MatMul");
      output = plan_.values[step.inputs[0]];
      output.name = step.node.outputs[0];
    }
    return output.stored.defined();
  }

  Plan plan_;
  std::set<std::string> unsupported_;
  std::vector<std::unordered_map<std::string, size_t>> scopes_{1};  // The innermost is last.
};

}  // namespace

Plan link(const Document& document) { return Linker(document).finish(); }

}  // namespace tandem::onnx_format
