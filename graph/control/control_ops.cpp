#include "tandem/graph/internal/control_ops.h"

#include <sstream>

#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/prepare.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/transfer.h"

namespace tandem {
namespace detail {
namespace {

// A number is known by its bits, and any other constant by its memory.
Key key_of(const Graph::Constant& constant) {
  const Tensor& tensor = constant.tensor;
  if (tensor.numel() == 1) return Key(constant.value, tensor.spec(), bits_of(tensor));
  const TensorImpl& memory = buffer_of(tensor);
  return Key(constant.value, tensor.spec(), memory.id, tensor.impl().data - memory.data);
}

Key key_of(const Graph& graph) {
  std::vector<Key> constants;
  constants.reserve(graph.constants.size());
  for (const Graph::Constant& constant : graph.constants) constants.push_back(key_of(constant));
  std::vector<int64_t> nodes;  // A Key for each would cost more than the passes do.
  const auto append = [&](const auto& words) {
    nodes.push_back(std::ssize(words));
    nodes.insert(nodes.end(), words.begin(), words.end());
  };
  for (const Node& node : graph.nodes) {
    nodes.push_back(reinterpret_cast<intptr_t>(node.op));
    append(node.attrs.words());
    append(node.attrs.payload ? node.attrs.payload->key.words() : std::span<const int64_t>());
    append(node.inputs);
    append(node.outputs);
  }
  return Key(graph.arguments, graph.specs_of(graph.arguments), constants, nodes, graph.results);
}

bool are_alike(const Spec& a, const Spec& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape();
}

bool is_flag(const Spec& spec) { return spec.dtype() == boolean && spec.numel() == 1; }

void require(bool holds, const Signature& call, const char* part) {
  if (!holds) fail("{}: its {} do not suit its bodies", call.op.name, part);
}

// Devices are not compared, since a traced graph may still have values on the CPU.
ControlInputs checked_inputs(const Signature& call, size_t body_count) {
  require(bodies_of(call.attrs).size() == body_count, call, "attributes");
  const ControlInputs counts = ControlInputs::of(call.op, call.attrs);
  require(call.inputs.size() >= counts.flags + counts.carries + counts.sequences, call, "inputs");
  const std::span<const Spec> inputs = call.inputs.subspan(counts.flags);
  for (const Graph& body : bodies_of(call.attrs)) {
    require(body.arguments.size() == inputs.size(), call, "inputs");
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Spec argument = body.values[body.arguments[i]].on(inputs[i].device());
      if (i < counts.carries) {
        require(are_alike(argument, inputs[i]) && argument.is_dense(), call, "carries");
      } else if (i < counts.carries + counts.sequences) {
        require(inputs[i].rank() > 0 && inputs[i].shape()[0] == call.attrs.as<ScanAttrs>().length &&
                    argument == item_of(inputs[i]),
                call, "sequences");
      } else {
        require(argument == inputs[i], call, "captures");
      }
    }
  }
  return counts;
}

std::vector<Spec> last_carries(const Signature& call, size_t body_count) {
  const size_t carries = checked_inputs(call, body_count).carries;
  const Graph& step = bodies_of(call.attrs).back();
  require(step.results.size() >= carries, call, "carries");
  std::vector<Spec> outputs = step.specs_of(std::span(step.arguments).first(carries));
  for (size_t i = 0; i < carries; ++i)
    require(are_alike(outputs[i], step.values[step.results[i]]), call, "carries");
  return outputs;
}

std::vector<Spec> scan_shape(const Signature& call) {
  std::vector<Spec> outputs = last_carries(call, 1);
  const Graph& step = bodies_of(call.attrs)[0];
  for (const ValueId y : std::span(step.results).subspan(outputs.size()))
    outputs.push_back(stack_of(step.values[y], call.attrs.as<ScanAttrs>().length));
  return outputs;
}

std::vector<Spec> while_shape(const Signature& call) {
  std::vector<Spec> outputs = last_carries(call, 2);
  const Graph& test = bodies_of(call.attrs)[0];
  require(test.results.size() == 1 && is_flag(test.values[test.results[0]]), call, "flags");
  return outputs;
}

// A result has the first branch's memory order, unless that is a broadcast, which has none.
std::vector<Spec> cond_shape(const Signature& call) {
  checked_inputs(call, 2);
  require(is_flag(call.inputs[0]), call, "flags");
  const std::span<const Graph> branches = bodies_of(call.attrs);
  std::vector<Spec> outputs = branches[0].specs_of(branches[0].results);
  const std::vector<Spec> others = branches[1].specs_of(branches[1].results);
  require(std::ranges::equal(outputs, others, are_alike), call, "results");
  for (size_t i = 0; i < outputs.size(); ++i)
    outputs[i] = (outputs[i].is_broadcast() ? others[i] : outputs[i]).dense();
  return outputs;
}

// Of one run of its costliest body, or of all a scan's steps.
int64_t body_flops(const Signature& call, const Spec& /*output*/) {
  double most = 0;
  for (const Graph& body : bodies_of(call.attrs)) {
    double flops = 0;
    for (const Node& node : body.nodes) {
      const std::vector<Spec> inputs = body.specs_of(node.inputs);
      flops += static_cast<double>(
          work_of({*node.op, inputs, node.attrs}, body.specs_of(node.outputs)).flops);
    }
    most = std::max(most, flops);
  }
  const int64_t runs = &call.op == &ops::scan ? call.attrs.as<ScanAttrs>().length : 1;
  return static_cast<int64_t>(std::min(most * static_cast<double>(runs), 0x1p62));
}

}  // namespace

Key Bodies::key() const {
  std::vector<Key> keys;
  keys.reserve(graphs.size());
  for (const Graph& graph : graphs) keys.push_back(key_of(graph));
  return Key(keys);
}

std::string Bodies::text() const {
  std::string text;
  for (size_t i = 0; i < graphs.size(); ++i) {
    text += fmt::format("\n  body {}:", i);
    std::istringstream lines(to_string(graphs[i]));
    for (std::string line; std::getline(lines, line);) text += "\n    " + line;
  }
  return text;
}

std::span<const Graph> bodies_of(const Attrs& attrs) {
  const auto* bodies = attrs.find<Bodies>();
  return bodies != nullptr ? bodies->graphs : std::span<const Graph>();
}

void edit_bodies(Node& node, const std::function<void(Graph&)>& edit) {
  const auto* bodies = node.attrs.find<Bodies>();
  if (bodies == nullptr) return;
  Bodies edited = *bodies;
  std::ranges::for_each(edited.graphs, edit);
  node.attrs = node.attrs.with(std::move(edited));
}

ControlInputs ControlInputs::of(const Op& op, const Attrs& attrs) {
  if (&op == &ops::cond) return {.flags = 1};
  if (&op == &ops::while_loop) return {.carries = bodies_of(attrs).back().results.size()};
  const auto scan = attrs.as<ScanAttrs>();
  return {0, static_cast<size_t>(scan.carries), static_cast<size_t>(scan.sequences)};
}

bool may_fail(const Node& node) {
  return node.op->may_fail || std::ranges::any_of(bodies_of(node.attrs), [](const Graph& body) {
           return std::ranges::any_of(body.nodes, may_fail);
         });
}

bool always_ends_well(const Node& node) {
  return !node.op->may_fail && node.op != &ops::while_loop &&
         std::ranges::all_of(bodies_of(node.attrs), [](const Graph& body) {
           return std::ranges::all_of(body.nodes, always_ends_well);
         });
}

Spec item_of(const Spec& sequence) {
  Shape shape = sequence.shape();
  Strides strides = sequence.strides();
  shape.erase(0);
  strides.erase(0);
  return {sequence.dtype(), shape, strides, sequence.device()};
}

Spec stack_of(const Spec& item, int64_t length) {
  Shape shape = item.shape();
  shape.insert(0, length);
  Dims order{0};
  for (const int64_t axis : item.memory_order()) order.push_back(axis + 1);
  return Spec::in_order(item.dtype(), shape, order, item.device());
}

}  // namespace detail

constinit const Op ops::scan{.name = "scan",
                             .attribute_names = "length carries sequences reversed map",
                             .shape = detail::scan_shape,
                             .flops = detail::body_flops,
                             .kernels = {detail::prepare_loop, detail::prepare_loop}};

constinit const Op ops::while_loop{.name = "while_loop",
                                   .shape = detail::while_shape,
                                   .flops = detail::body_flops,
                                   .kernels = {detail::prepare_loop, detail::prepare_loop}};

constinit const Op ops::cond{.name = "cond",
                             .shape = detail::cond_shape,
                             .flops = detail::body_flops,
                             .kernels = {detail::prepare_cond, detail::prepare_cond}};

}  // namespace tandem
