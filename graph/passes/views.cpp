#include "tandem/graph/passes/views.h"

#include "tandem/ops/internal/strides.h"
#include "tandem/ops/view.h"

namespace tandem::passes {
namespace {

Dims permuted(const Dims& values, const Dims& order) {
  Dims result;
  for (const int64_t axis : order) result.push_back(values[axis]);
  return result;
}

}  // namespace

std::vector<NodeId> reindexings_of(const Rewriter& graph, ValueId value) {
  std::vector<NodeId> views;
  for (;; value = graph.output(views.back())) {
    const NodeId reader = graph.only_reader(value);
    if (reader == no_node || graph[reader].op->view == nullptr) return views;
    const Spec& shown = graph.spec(graph.output(reader));
    if (shown.numel() != graph.spec(value).numel() || shown.numel() == 0 || !shown.is_dense())
      return views;
    views.push_back(reader);
  }
}

ValueId insert_views(Rewriter& graph, NodeId before, std::span<const NodeId> views, ValueId value) {
  for (const NodeId view : views) value = graph.insert(before, graph[view], {value});
  return value;
}

Tensor without_repeats(Tensor x) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.strides()[axis] == 0) x = slice(x, axis, 0, 1);
  }
  return x;
}

bool Reindexing::suits(const Spec& operand) const {
  const Dims order = from_.memory_order();
  const Spec in_order(operand.dtype(), permuted(from_.shape(), order),
                      permuted(broadcast_strides(operand, from_.rank()), order));
  return detail::reshaped_strides(in_order, permuted(to_.shape(), to_.memory_order())).has_value();
}

Tensor Reindexing::operator()(const Tensor& operand) const {
  if (operand.numel() == 1) return reshape(operand, {});
  const Dims order = to_.memory_order();
  const Tensor in_order = transpose(broadcast_to(operand, from_.shape()), from_.memory_order());
  return without_repeats(
      transpose(reshape(in_order, permuted(to_.shape(), order)), detail::inverse_of(order)));
}

}  // namespace tandem::passes
