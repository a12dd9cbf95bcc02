#include "tandem/graph/internal/control_ops.h"
#include "tandem/graph/internal/cuts.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/models/onnx/internal/emitter.h"
#include "tandem/ops/attention.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/attention.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::onnx_format {
namespace {

constexpr int64_t written_opset = 18;

bool are_alike(const Graph& a, const Graph& b) {
  return std::ranges::equal(a.nodes, b.nodes,
                            [](const tandem::Node& x, const tandem::Node& y) {
                              return x.op == y.op && x.inputs == y.inputs && x.outputs == y.outputs;
                            }) &&
         std::ranges::equal(a.constants, b.constants, {}, &Graph::Constant::value,
                            &Graph::Constant::value) &&
         a.results == b.results;
}

Graph traced_by_shapes(detail::FlatFunction function, const detail::Flat& arguments) {
  try {
    return detail::trace_graph(function, arguments);
  } catch (const detail::NeedsArgument& error) {
    if (error.is_computed) {
      fail(
          "export_onnx: the function reads a computed value on the host, as specialize and x[mask] "
          "do, and as an imported model does for a NonZero or a size that depends on data, so the "
          "file would hold for one value only; keep the sizes fixed, and choose with td::where or "
          "td::cond");
    }
    fail(
        "export_onnx: the function reads its {} argument on the host, as specialize does, and as "
        "an imported model does for a shape, an axis or a Range, so the file would hold for one "
        "value only; make it a constant, or give that input an initializer",
        error.argument);
  }
}

// The file's operator set has no attention, so it is written in the ops that make it up.
void take_attention_apart(Graph& graph) {
  for (tandem::Node& node : graph.nodes) detail::edit_bodies(node, take_attention_apart);
  passes::run(graph, [](passes::Rewriter& edited) {
    for (const passes::NodeId id : edited.nodes()) {
      if (edited[id].op != &ops::attention && edited[id].op != &ops::attention_gradient) continue;
      const tandem::Node node = edited[id];
      for (size_t i = 0; i < (node.op == &ops::attention ? 1 : node.outputs.size()); ++i) {
        if (edited.uses(node.outputs[i]) == 0) continue;
        const auto in_parts = [&](const TensorList& inputs) {
          const Tensor result = detail::attention_in_parts(*node.op, inputs, node.attrs, i);
          return with_memory_order(result, edited.spec(node.outputs[i]).memory_order());
        };
        edited.replace_uses(node.outputs[i], edited.insert(id, node.inputs, in_parts));
      }
    }
  });
}

Graph traced(detail::FlatFunction function, detail::Flat arguments, std::optional<int64_t> batch) {
  for (Tensor& argument : arguments.tensors) {
    Shape shape = argument.shape();
    if (batch && !shape.empty()) shape[0] = *batch;
    argument = detail::stand_in(Spec(argument.dtype(), shape, argument.device()));
  }
  Graph graph = traced_by_shapes(function, arguments);
  if (std::ranges::any_of(graph.variables, &Graph::Capture::is_written)) {
    fail(
        "export_onnx: the function writes a Variable or draws random numbers, and a frozen graph "
        "cannot; call eval() on its modules");
  }
  take_attention_apart(graph);
  passes::run(graph, passes::remove_dead_code);
  return graph;
}

// What a branch on the batch size would change. A size of 1 makes some views and copies needless.
void list_ops(const Graph& graph, std::vector<const Op*>& list) {
  for (const tandem::Node& node : graph.nodes) {
    if (node.op->view == nullptr && node.op != &ops::copy) list.push_back(node.op);
    for (const Graph& body : detail::bodies_of(node.attrs)) list_ops(body, list);
  }
}

auto outline_of(const Graph& graph) {
  std::pair<std::vector<const Op*>, std::vector<int>> outline;
  list_ops(graph, outline.first);
  for (const ValueId result : graph.results) outline.second.push_back(graph.values[result].rank());
  return outline;
}

std::vector<Graph> traced_by_batch(detail::FlatFunction function, const detail::Flat& arguments) {
  std::vector<Graph> graphs;
  graphs.reserve(traced_batches.size());
  for (const int64_t batch : traced_batches) graphs.push_back(traced(function, arguments, batch));
  std::optional<Graph> single;
  try {
    single = traced(function, arguments, 1);
  } catch (const Error&) {
    return graphs;  // It has no result there that the file could miss.
  }
  if (outline_of(*single) != outline_of(graphs[0])) refuse_batch("the function's ops change");
  return graphs;
}

}  // namespace

void refuse_batch(std::string_view what) {
  fail("export_onnx: {} with the batch size, so that cannot be symbolic; export a fixed one", what);
}

Emitter::Emitter(std::vector<Graph> graphs, const OnnxExportOptions& options)
    : graphs_(std::move(graphs)),
      document_{.opset = written_opset, .producer = std::string(own_producer)},
      known_(graphs_[0].values.size()),
      names_(known_.size()),
      origins_(known_.size()) {
  const Graph& graph = graphs_[0];
  require_alike_graphs();
  for (const std::string& name : names_for("input", options.input_names, graph.arguments.size())) {
    const ValueId argument = graph.arguments[document_.inputs.size()];
    document_.inputs.push_back(declare(names_[argument] = name, argument));
    note_if_empty(argument);
  }
  output_names_ = names_for("output", options.output_names, graph.results.size());
  std::map<uint64_t, std::string> weight_names;
  for (const auto& [name, variable] : options.state) weight_names.try_emplace(variable.id(), name);
  for (const Graph::Capture& capture : graph.variables) {
    known_[capture.initial] = capture.variable.value();
    origins_[capture.initial] =
        weight_names.try_emplace(capture.variable.id(), "weight").first->second;
  }
  for (const tandem::Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) {
      if (!origins_[input].empty()) ++readers_of_weights_[input];
    }
  }
}

void Emitter::require_alike_graphs() const {
  if (!are_alike(graphs_[0], graphs_.back()) || !are_alike(graphs_[0], graphs_[graphs_.size() / 2]))
    refuse_batch("the function's ops change");
}

Names Emitter::take_graph() {
  const Graph& graph = graphs_[0];
  for (size_t index = 0; index < graph.constants.size(); ++index) take_constant(index);
  for (node_ = 0; node_ < graph.nodes.size(); ++node_) take_node();
  Names results;
  for (const ValueId result : graph.results) results.push_back(value(result, spec(result).dtype()));
  return results;
}

Document Emitter::finish() && {
  const Names computed = take_graph();
  for (size_t i = 0; i < computed.size(); ++i) {
    const std::string& name = output_names_[i];
    document_.nodes.push_back({"Identity", name, {computed[i]}, {name}, {}});
    document_.outputs.push_back(declare(name, graphs_[0].results[i]));
  }
  return std::move(document_);
}

std::vector<std::string> Emitter::names_for(const std::string& kind, std::vector<std::string> given,
                                            size_t count) {
  for (size_t i = 0, wanted = given.empty() ? count : 0; i < wanted; ++i)
    given.push_back(count == 1 ? kind : fmt::format("{}_{}", kind, i));
  if (given.size() != count)
    fail("export_onnx: got {} {} name(s) for {}", given.size(), kind, count);
  for (const std::string& name : given) {
    if (name.empty() || unique(name) != name)
      fail("export_onnx: the name '{}' is empty or used twice; give each its own", name);
  }
  return given;
}

std::string Emitter::unique(const std::string& name) {
  const int earlier = root_->uses_of_names_[name]++;
  return earlier == 0 ? name : unique(fmt::format("{}_{}", name, earlier));
}

OnnxValue Emitter::declare(const std::string& name, ValueId value) const {
  std::vector<OnnxDim> shape;
  for (int axis = 0; axis < spec(value).rank(); ++axis) {
    const int64_t first = spec(value).shape()[axis];
    const int64_t last = graphs_.back().values[value].shape()[axis];
    const bool is_batch = first == traced_batches.front() && last == traced_batches.back();
    shape.push_back({first == last ? std::optional(first) : std::nullopt, is_batch ? "batch" : ""});
  }
  return {name, spec(value).dtype(), shape};
}

// One that grows with the batch must repeat along those axes, as zeros do.
void Emitter::take_constant(size_t index) {
  const auto& [value, tensor] = graphs_[0].constants[index];
  const Shape& largest = graphs_.back().values[value].shape();
  Tensor once = tensor;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (largest[axis] != tensor.size(axis)) once = slice(once, axis, 0, 1);
  }
  for (const Graph& graph : graphs_) {
    const Tensor& other = graph.constants[index].tensor;
    if (!all(logical_or(other == once, logical_and(isnan(other), isnan(once)))).item<bool>())
      refuse_batch("a constant changes");
  }
  if (largest == tensor.shape()) {
    known_[value] = tensor;
  } else {
    names_[value] = repeated(once, value);
  }
}

// Runtimes differ on what they make of an empty tensor, so they are left none to compute with.
void Emitter::note_if_empty(ValueId value) {
  if (spec(value).numel() == 0 && graphs_.back().values[value].shape() == spec(value).shape())
    known_[value] = zeros(spec(value).shape(), spec(value).dtype()).to(spec(value).device());
}

// Whether to compute it ahead. A transposed copy would untie a weight from its other readers.
bool Emitter::follows_from_weights(const tandem::Node& node) const {
  const auto readers = node.op == &ops::transpose ? readers_of_weights_.find(node.inputs[0])
                                                  : readers_of_weights_.end();
  if (readers != readers_of_weights_.end() && readers->second > 1) return false;
  return std::ranges::all_of(node.inputs, [&](ValueId input) { return known_[input].defined(); }) &&
         node.attrs == graphs_.back().nodes[node_].attrs;
}

void Emitter::require_fixed_attributes(size_t sized) const {
  const std::span<const int64_t> own = graphs_[0].nodes[node_].attrs.words();
  const size_t fixed = own.size() - std::min(sized, own.size());
  for (const Graph& graph : graphs_) {
    const std::span<const int64_t> other = graph.nodes[node_].attrs.words();
    if (other.size() != own.size() || !std::ranges::equal(own.first(fixed), other.first(fixed)))
      refuse_batch(fmt::format("a setting of {} changes", graph.nodes[node_].op->name));
  }
}

void Emitter::take_node() {
  const tandem::Node& node = graphs_[0].nodes[node_];
  for (const ValueId output : node.outputs) note_if_empty(output);
  if (std::ranges::all_of(node.outputs, [&](ValueId output) { return known_[output].defined(); }))
    return;
  if (!detail::bodies_of(node.attrs).empty()) {
    const Names outputs = node.op == &ops::scan   ? take_scan()
                          : node.op == &ops::cond ? take_cond()
                                                  : take_while_loop();
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!known_[node.outputs[i]].defined()) names_[node.outputs[i]] = outputs[i];
    }
    return;
  }
  if (!follows_from_weights(node)) {
    names_[node.outputs[0]] = translate(node, *this);
    return;
  }
  std::vector<TensorRef> inputs;
  std::string origin;
  for (const ValueId input : node.inputs) {
    inputs.emplace_back(known_[input]);
    if (origin.empty()) origin = origins_[input];
  }
  std::vector<Tensor> outputs(node.outputs.size());
  dispatch(*node.op, inputs, node.attrs, outputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    known_[node.outputs[i]] = outputs[i];
    origins_[node.outputs[i]] = origin;
  }
}

std::string Emitter::repeated(const Tensor& tensor, ValueId value) {
  std::vector<Dims> shapes;
  shapes.reserve(graphs_.size());
  for (const Graph& graph : graphs_) shapes.push_back(graph.values[value].shape());
  // Few runtimes expand bf16.
  const bool widens = tensor.dtype() == bf16;
  std::string copies =
      add({"Expand",
           "",
           {constant(widens ? cast(tensor, f32) : tensor, value), list_of(shapes, false)},
           {},
           {}});
  return widens ? add({"Cast", "", {copies}, {}, {{"to", code_of(bf16)}}}) : copies;
}

std::string Emitter::value(ValueId value, DType dtype) {
  if (const auto outer = captured_.find(value); outer != captured_.end())
    names_[value] = outer_->value(outer->second, spec(value).dtype());
  if (names_[value].empty()) {
    Tensor once = known_[value];
    for (int axis = 0; axis < once.rank() && once.numel() != 0; ++axis) {
      if (once.strides()[axis] == 0) once = slice(once, axis, 0, 1);
    }
    names_[value] =
        once.shape() == spec(value).shape() ? constant(once, value) : repeated(once, value);
  }
  if (dtype == spec(value).dtype()) return names_[value];
  return add({"Cast", "", {names_[value]}, {}, {{"to", code_of(dtype)}}});
}

std::string Emitter::constant(const Tensor& tensor, std::optional<ValueId> source) {
  const bool is_named = source && !origins_[*source].empty();
  // A reader would take such an initializer for a weight, and train it.
  if (!is_named && is_float(tensor.dtype()) && tensor.rank() > 0)
    return add({"Constant", "", {}, {}, {{"value", tensor}}});
  return root_->document_.initializers
      .emplace_back(unique(is_named ? origins_[*source] : "constant"), tensor)
      .first;
}

std::string Emitter::add(Node node, int outputs) {
  const std::vector<tandem::Node>& nodes = graphs_[0].nodes;
  const std::string name = node_ < nodes.size() ? nodes[node_].scope + "/" + node.op : node.op;
  while (std::ssize(node.outputs) < outputs) node.name = node.outputs.emplace_back(unique(name));
  return target_->nodes.emplace_back(std::move(node)).name;
}

std::string Emitter::sizes(const Sizes& of, bool may_infer) {
  std::vector<Dims> samples;
  samples.reserve(graphs_.size());
  for (const Graph& graph : graphs_) samples.push_back(of(graph, graph.nodes[node_]));
  return list_of(samples, may_infer);
}

std::string Emitter::batch_size() {
  if (batch_.empty()) {
    const auto batched = std::ranges::find_if(
        graphs_[0].arguments, [&](ValueId input) { return spec(input).rank() > 0; });
    batch_ = add({"Shape", "", {names_[*batched]}, {}, {{"end", int64_t{1}}}});
  }
  return batch_;
}

std::string Emitter::list_of(const std::vector<Dims>& samples, bool may_infer) {
  std::vector<int64_t> slopes;
  std::vector<int64_t> offsets;
  for (int i = 0; i < samples[0].size(); ++i) {
    slopes.push_back(samples[samples.size() / 2][i] - samples[0][i]);
    offsets.push_back(samples[0][i] - (slopes[i] * traced_batches.front()));
    if (samples.back()[i] != offsets[i] + (slopes[i] * traced_batches.back()))
      refuse_batch("a size does not grow in step");
  }
  const auto growing = std::ranges::count_if(slopes, [](int64_t slope) { return slope != 0; });
  if (growing == 0 || (growing == 1 && may_infer)) {
    for (size_t i = 0; i < slopes.size(); ++i) offsets[i] = slopes[i] != 0 ? -1 : offsets[i];
    return constant(tensor(offsets));
  }
  const auto combine = [&](const char* op, const std::string& a, const Tensor& b) {
    return add({op, "", {a, constant(b)}, {}, {}});
  };
  std::string list =
      combine("Add", combine("Mul", root_->batch_size(), tensor(slopes)), tensor(offsets));
  // Below 0, a slice's bound would count from the end.
  return std::ranges::min(offsets) < 0 ? combine("Max", list, tensor(int64_t{0})) : list;
}

}  // namespace tandem::onnx_format

void tandem::detail::export_flat(const std::filesystem::path& path,
                                 const OnnxExportOptions& options, FlatFunction function,
                                 const Flat& arguments) {
  using namespace onnx_format;
  const NoGrad no_grad;
  // Its own sizes first, so that an error that has nothing to do with the batch says so.
  std::vector<Graph> graphs{traced(function, arguments, std::nullopt)};
  if (options.symbolic_batch) graphs = traced_by_batch(function, arguments);
  for (Graph& graph : graphs) {
    passes::run(graph, passes::fold_batch_norm);
    passes::run(graph, passes::remove_dead_code);
  }
  if (graphs[0].results.empty()) fail("export_onnx: the function returns no tensor");
  write_document(path, Emitter(std::move(graphs), options).finish());
}
