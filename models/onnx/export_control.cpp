// Writes a scan as Scan, or as Loop if it has no sequences; a while_loop as Loop; and a cond as If.
#include "tandem/graph/internal/control_ops.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/models/onnx/internal/emitter.h"
#include "tandem/ops/create.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::onnx_format {
namespace {

void append(Names& names, const Names& more) {
  names.insert(names.end(), more.begin(), more.end());
}

// ONNX Runtime wants the condition of a Loop to keep its shape.
std::string as_scalar(Emitter& out, const std::string& one_element) {
  return out.add({"Squeeze", "", {one_element}, {}, {}});
}

}  // namespace

Emitter::Emitter(Emitter& outer, size_t body, size_t captures, Document& target)
    : outer_(&outer), root_(outer.root_), depth_(outer.depth_ + 1), target_(&target) {
  if (depth_ > max_subgraph_depth) {
    fail("export_onnx: loops and branches lie over {} levels deep, which is the limit",
         max_subgraph_depth);
  }
  for (const Graph& graph : outer.graphs_) {
    graphs_.push_back(detail::bodies_of(graph.nodes[outer.node_].attrs)[body]);
    passes::run(graphs_.back(), passes::remove_dead_code);
  }
  require_alike_graphs();
  const Graph& graph = graphs_[0];
  known_.resize(graph.values.size());
  names_.resize(known_.size());
  origins_.resize(known_.size());
  const std::vector<ValueId>& inputs = outer.graphs_[0].nodes[outer.node_].inputs;
  for (size_t i = 1; i <= captures; ++i) {
    const ValueId own = graph.arguments[graph.arguments.size() - i];
    const ValueId source = captured_[own] = inputs[inputs.size() - i];
    known_[own] = outer.known_[source];
    origins_[own] = outer.origins_[source];
    if (!origins_[own].empty()) readers_of_weights_[own] = 2;  // It may have others outside.
  }
}

Names Emitter::take_body(const Names& arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const ValueId own = graphs_[0].arguments[i];
    note_if_empty(own);
    if (!known_[own].defined()) names_[own] = arguments[i];
  }
  return take_graph();
}

// Of the subgraph. With nothing to be `like`, it is 0-d.
std::string Emitter::new_input(const std::string& kind, std::optional<ValueId> like, DType dtype) {
  const std::string name = unique(kind);
  target_->inputs.push_back(like ? declare(name, *like)
                                 : OnnxValue{name, dtype, std::vector<OnnxDim>()});
  return name;
}

// With nothing to be `like`, it is a condition.
void Emitter::add_output(const std::string& computed, std::optional<ValueId> like) {
  const std::string name = add({"Identity", "", {computed}, {}, {}});
  target_->outputs.push_back(like ? declare(name, *like)
                                  : OnnxValue{name, boolean, std::vector<OnnxDim>()});
}

Names Emitter::add_control(Node node, size_t outputs) {
  add(std::move(node), static_cast<int>(outputs));
  return target_->nodes.back().outputs;
}

Names Emitter::input_names(size_t begin, size_t end) {
  Names names;
  for (size_t i = begin; i < end; ++i) {
    const ValueId input = graphs_[0].nodes[node_].inputs[i];
    names.push_back(value(input, spec(input).dtype()));
  }
  return names;
}

Names Emitter::take_scan() {
  const tandem::Node& node = graphs_[0].nodes[node_];
  const auto [length, carries, sequences, is_reversed, is_map] = node.attrs.as<detail::ScanAttrs>();
  const auto operands = static_cast<size_t>(carries + sequences);
  const auto subgraph = std::make_shared<Document>();
  Emitter body(*this, 0, node.inputs.size() - operands, *subgraph);
  Node made{sequences == 0 ? "Loop" : "Scan", "", {}, {}, {{"body", subgraph}}};
  if (sequences == 0) {
    const std::string count = sizes([](const Graph& /*graph*/, const tandem::Node& own) {
      return Dims{own.attrs.as<detail::ScanAttrs>().length};
    });
    made.inputs = {as_scalar(*this, count), constant(tensor(true))};
    body.new_input("step", std::nullopt, i64);
    body.add_output(body.new_input("goes_on", std::nullopt, boolean), std::nullopt);
  } else {
    made.attributes["num_scan_inputs"] = sequences;
    const size_t stacks = node.outputs.size() - carries;
    if (is_reversed != 0)
      made.attributes["scan_input_directions"] = std::vector<int64_t>(sequences, 1);
    if (is_reversed != 0 && stacks != 0)
      made.attributes["scan_output_directions"] = std::vector<int64_t>(stacks, 1);
  }
  append(made.inputs, input_names(0, operands));
  const Graph& graph = body.graphs_[0];
  Names arguments;
  for (size_t i = 0; i < operands; ++i)
    arguments.push_back(
        body.new_input(std::cmp_less(i, carries) ? "carry" : "item", graph.arguments[i]));
  for (size_t i = 0; const std::string& result : body.take_body(arguments))
    body.add_output(result, graph.results[i++]);
  Names outputs = add_control(std::move(made), node.outputs.size());
  for (size_t i = carries; sequences == 0 && is_reversed != 0 && i < outputs.size(); ++i) {
    const auto list = [&](int64_t item) { return constant(tensor(std::vector{item})); };
    outputs[i] =
        add({"Slice", "", {outputs[i], list(-1), list(INT64_MIN), list(0), list(-1)}, {}, {}});
  }
  return outputs;
}

// A Loop takes its first condition as an input, and each later one from its body.
Names Emitter::take_while_loop() {
  const tandem::Node& node = graphs_[0].nodes[node_];
  const size_t carries = node.outputs.size();
  const size_t captures = node.inputs.size() - carries;
  const auto test = [&](const Names& state, Document& target) {
    Emitter out(*this, 0, captures, target);
    return as_scalar(out, out.take_body(state)[0]);
  };
  const Names start = input_names(0, carries);
  const auto subgraph = std::make_shared<Document>();
  Node made{"Loop", "", {"", test(start, *target_)}, {}, {{"body", subgraph}}};
  append(made.inputs, start);
  Emitter body(*this, 1, captures, *subgraph);
  const Graph& graph = body.graphs_[0];
  body.new_input("step", std::nullopt, i64);
  body.new_input("goes_on", std::nullopt, boolean);
  Names arguments;
  for (size_t i = 0; i < carries; ++i)
    arguments.push_back(body.new_input("carry", graph.arguments[i]));
  const Names next = body.take_body(arguments);
  body.add_output(test(next, *subgraph), std::nullopt);
  for (size_t i = 0; i < carries; ++i) body.add_output(next[i], graph.results[i]);
  return add_control(std::move(made), carries);
}

Names Emitter::take_cond() {
  const tandem::Node& node = graphs_[0].nodes[node_];
  Node made{"If", "", input_names(0, 1), {}, {}};
  for (size_t index = 0; const char* side : {"then_branch", "else_branch"}) {
    const auto subgraph = std::make_shared<Document>();
    Emitter body(*this, index++, node.inputs.size() - 1, *subgraph);
    for (size_t i = 0; const std::string& result : body.take_body({}))
      body.add_output(result, body.graphs_[0].results[i++]);
    made.attributes[side] = subgraph;
  }
  return add_control(std::move(made), node.outputs.size());
}

}  // namespace tandem::onnx_format
