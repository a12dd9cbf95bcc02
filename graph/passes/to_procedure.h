// From nodes of a graph to one procedure of loop nests.
#pragma once

#include <unordered_map>

#include "tandem/graph/passes/rewriter.h"
#include "tandem/ops/nests/nest.h"

namespace tandem::passes {

using Constants = std::unordered_map<ValueId, Tensor>;
Constants constants_of(const Graph& graph);

/// Whether the op has a rule that takes this call. Its operands are not empty.
bool has_nests(const Graph& graph, const Constants& constants, const Node& node);

/// Leading axes along which some nodes are independent, and how many of those rows run at a time.
struct Rows {
  int64_t count() const { return Spec(u8, shape).numel(); }
  /// From one row to the next in `spec`, broadcast to `rank` axes; nothing unless that is even.
  std::optional<int64_t> stride_in(const Spec& spec, int rank) const;
  /// One block of that, which has the same rank.
  Spec block_of(const Spec& spec, int rank) const;

  Shape shape;  ///< If it is empty, the nodes run whole.
  int64_t block = 1;
};

/// Whether the node's inputs broadcast to its outputs' shape.
bool is_pointwise(const Node& node);
/// What such a node computes.
detail::Program program_of(const Graph& graph, const Node& node);

/// A node that computes `outputs` as `nodes` do, which `graph` no longer has. It reads through the
/// views that those read.
Node to_procedure(Rewriter& graph, const Constants& constants, std::span<const Node> nodes,
                  const std::vector<ValueId>& outputs, const Rows& rows);

}  // namespace tandem::passes
