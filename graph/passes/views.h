// Looking through reshapes and transposes, which give the same memory other indices.
#pragma once

#include "tandem/graph/passes/rewriter.h"

namespace tandem::passes {

/// The views that follow a dense value one after another. Each alone reads the one before, and
/// shows every element once.
std::vector<NodeId> reindexings_of(const Rewriter& graph, ValueId value);

/// Inserts copies of such views, from `value` on, and gives the last one's result.
ValueId insert_views(Rewriter& graph, NodeId before, std::span<const NodeId> views, ValueId value);

/// A view of `x` with size 1 along each axis that it is broadcast on.
Tensor without_repeats(Tensor x);

/// Two dense specs of one block of memory. An operand of elementwise work on the first needs other
/// strides for the same work on the second.
class Reindexing {
 public:
  Reindexing(const Spec& from, const Spec& to) : from_(from), to_(to) {}

  /// Whether strides can do that.
  bool suits(const Spec& operand) const;
  /// A view of an operand that suits. It has size 1 wherever it is broadcast.
  Tensor operator()(const Tensor& operand) const;

 private:
  Spec from_, to_;
};

}  // namespace tandem::passes
