// A backward sweep finds the part of each value that is read. A forward one then computes those
// parts alone, as far back as ops treat the indices of an axis apart.
#include <numeric>

#include "tandem/graph/passes/passes.h"
#include "tandem/ops/attention.h"
#include "tandem/ops/internal/attention.h"
#include "tandem/ops/internal/statistics.h"
#include "tandem/ops/internal/strides.h"
#include "tandem/ops/matmul.h"
#include "tandem/ops/softmax.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/prepare.h"

namespace tandem::passes {
namespace {

using detail::SliceAttrs;

constexpr int whole = -1;

// Some indices of one axis, unless that is `whole`.
struct Part {
  int axis = whole;
  int64_t begin = 0, end = 0;
};

int axis_after_reshape(const Shape& from, int axis, const Shape& to) {
  const auto items_before = [](const Shape& shape, int end) {
    return std::accumulate(shape.begin(), shape.begin() + end, int64_t{1}, std::multiplies());
  };
  for (int other = 0; other < to.size(); ++other) {
    if (to[other] == from[axis] && items_before(to, other) == items_before(from, axis))
      return other;
  }
  return whole;
}

// If each index along `axis` of a node's output needs only that index of its inputs: their axes.
std::optional<Dims> input_axes(const Rewriter& graph, NodeId id, int axis) {
  const Node& node = graph[id];
  const Spec& output = graph.spec(node.outputs[0]);
  const int from_end = output.rank() - axis;
  Dims axes;
  if (node.attrs.payload || node.op->may_fail || node.inputs.size() > max_rank) return std::nullopt;
  for (const ValueId input : node.inputs) {
    const Shape& shape = graph.spec(input).shape();
    const int own = shape.size() - from_end;
    axes.push_back(own >= 0 && shape[own] != 1 ? own : whole);
  }
  const auto is_among = [&](std::initializer_list<const Op*> listed) {
    return std::ranges::count(listed, node.op) != 0;
  };
  if (node.op->elementwise || (is_among({&ops::softmax, &ops::log_softmax}) && from_end > 1))
    return axes;
  if (is_among({&ops::sum, &ops::mean, &ops::variance, &ops::inverse_deviation, &ops::sum_squares,
                &ops::max, &ops::min}) &&
      graph.spec(node.inputs[0]).rank() == output.rank())
    return axes;
  if (node.op == &ops::transpose) return Dims{node.attrs[axis]};
  if (node.op == &ops::reshape) {
    const int own = axis_after_reshape(output.shape(), axis, graph.spec(node.inputs[0]).shape());
    if (own != whole) return Dims{own};
  }
  if (node.op == &ops::matmul && from_end > 1) {
    if (from_end == 2) axes[1] = whole;
    return axes;
  }
  if (node.op == &ops::attention && from_end == 2 && graph.uses(node.outputs[1]) == 0 &&
      node.attrs.as<detail::AttentionAttrs>().is_causal == 0) {
    axes[detail::AttentionCall::key] = axes[detail::AttentionCall::value] = whole;
    return axes;
  }
  return std::nullopt;
}

using Specs = std::vector<std::pair<ValueId, Spec>>;

// Whether the value may have this spec, which only closes its gaps. It notes that, and the specs
// that its views then have.
bool may_have_spec(const Rewriter& graph, ValueId value, const Spec& spec, Specs& changes) {
  if (spec == graph.spec(value)) return true;
  if (graph.is_exit(value)) return false;
  changes.emplace_back(value, spec);
  return std::ranges::all_of(graph.readers(value), [&](NodeId id) {
    const Node& reader = graph[id];
    if (reader.attrs.payload) return false;
    std::vector<Spec> inputs = graph.graph().specs_of(reader.inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (reader.inputs[i] == value) inputs[i] = spec;
    }
    const std::vector<Spec> outputs = detail::output_specs({*reader.op, inputs, reader.attrs});
    return reader.op->view != nullptr ? may_have_spec(graph, reader.outputs[0], outputs[0], changes)
                                      : outputs == graph.graph().specs_of(reader.outputs);
  });
}

class Narrowing {
 public:
  explicit Narrowing(Rewriter& graph)
      : graph_(&graph), read_(graph.graph().values.size()), narrowed_(read_.size(), -1) {}

  void run() {
    std::vector<NodeId> narrow;
    for (const NodeId id : graph_->nodes() | std::views::reverse) {
      if (note_reads(id)) narrow.push_back(id);
    }
    for (const NodeId id : narrow | std::views::reverse)
      (*graph_)[id].op == &ops::slice ? replace_slice(id) : add_narrow_copy(id);
  }

 private:
  // Smaller values cost little, and are likely to be fused with their slices.
  static constexpr int64_t least_elements = 1 << 12;

  void note(ValueId value, const Part& part) {
    std::optional<Part>& all = read_[value];
    all = !all ? part
          : all->axis != part.axis
              ? Part()
              : Part{part.axis, std::min(all->begin, part.begin), std::max(all->end, part.end)};
  }

  Part read_by_slice(NodeId id) const {
    const Spec& output = graph_->spec(graph_->output(id));
    const auto [axis, begin, length, step] = (*graph_)[id].attrs.as<SliceAttrs>();
    Specs changes;
    if (graph_->spec((*graph_)[id].inputs[0]).numel() < least_elements || output.numel() == 0 ||
        output.is_broadcast() ||
        !may_have_spec(*graph_, graph_->output(id), output.dense(), changes))
      return {};
    return {static_cast<int>(axis), begin, begin + ((length - 1) * step) + 1};
  }

  // Gives whether the node is a slice, or needs to compute at most half of its output.
  bool note_reads(NodeId id) {
    const Node& node = (*graph_)[id];
    if (node.op == &ops::slice) {
      note(node.inputs[0], read_by_slice(id));
      return true;
    }
    const ValueId output = node.outputs[0];
    Part part = read_[output].value_or(Part());
    std::optional<Dims> axes;
    if (part.axis != whole && !graph_->is_exit(output) && !graph_->is_invariant(output) &&
        2 * (part.end - part.begin) <= graph_->spec(output).shape()[part.axis])
      axes = input_axes(*graph_, id, part.axis);
    for (int i = 0; i < std::ssize(node.inputs); ++i)
      note(node.inputs[i], {axes ? static_cast<int>((*axes)[i]) : whole, part.begin, part.end});
    return axes.has_value();
  }

  // What stands for a value from here on, and the index that this starts at.
  std::pair<ValueId, int64_t> source_of(ValueId value) const {
    if (value >= std::ssize(narrowed_) || narrowed_[value] < 0) return {value, 0};
    return {narrowed_[value], read_[value].value_or(Part()).begin};
  }

  void add_narrow_copy(NodeId id) {
    const Node node = (*graph_)[id];
    const Part part = read_[node.outputs[0]].value_or(Part());
    const Dims axes = input_axes(*graph_, id, part.axis).value_or(Dims());
    Shape shape = graph_->spec(node.outputs[0]).shape();
    shape[part.axis] = part.end - part.begin;
    std::vector<ValueId> sources;
    sources.reserve(node.inputs.size());
    for (const ValueId input : node.inputs) sources.push_back(source_of(input).first);
    narrowed_[node.outputs[0]] = graph_->insert(id, sources, [&](TensorList x) {
      for (int i = 0; i < axes.size(); ++i) {
        const int64_t first = source_of(node.inputs[i]).second;
        if (axes[i] != whole)
          x[i] = slice(x[i], static_cast<int>(axes[i]), part.begin - first, part.end - first);
      }
      if (node.op == &ops::reshape) return reshape(x[0], shape);
      if (node.op == &ops::softmax || node.op == &ops::log_softmax) x[0] = contiguous(x[0]);
      TensorList outputs(node.outputs.size());
      dispatch(*node.op, PoolVector<TensorRef>(x.begin(), x.end()), node.attrs, outputs);
      return outputs[0];
    });
  }

  void replace_slice(NodeId id) {
    const auto [source, first] = source_of((*graph_)[id].inputs[0]);
    if (source == (*graph_)[id].inputs[0]) return;
    const ValueId old = graph_->output(id);
    const Spec dense = graph_->spec(old).dense();
    auto attrs = (*graph_)[id].attrs.as<SliceAttrs>();
    attrs.begin -= first;
    Specs changes;
    may_have_spec(*graph_, old, dense, changes);
    for (const auto& [value, spec] : changes) graph_->graph().values[value] = spec;
    graph_->replace_uses(old, graph_->insert(id, std::array{source}, [&](const TensorList& x) {
      return with_memory_order(apply(ops::slice, {x[0]}, Attrs::of(attrs)), dense.memory_order());
    }));
    graph_->erase_if_unused(id);
  }

  Rewriter* graph_;
  std::vector<std::optional<Part>> read_;  // By value: all that its readers so far need.
  std::vector<ValueId> narrowed_;          // By value: that part of it, or -1.
};

}  // namespace

void compute_only_slices(Rewriter& graph) { Narrowing(graph).run(); }

}  // namespace tandem::passes
