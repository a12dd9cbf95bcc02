// A traced td::vmap is a scan whose steps are independent, and so is its gradient. So tapes,
// Variables and ops with no rule need nothing new. This runs all such a scan's steps at once.
#pragma once

#include "tandem/graph/internal/control_ops.h"
#include "tandem/graph/internal/tracer.h"

namespace tandem::detail {

/// By value of a body: whether it differs from one step of the map to the next.
using Variation = std::vector<bool>;

/// From that of the body's arguments.
Variation variation_in(const Graph& body, const std::vector<bool>& arguments);

/// Whether `BatchedBody` takes it. A `while_loop` that varies must run item by item, and so must a
/// branch whose other side might throw or hang.
bool can_batch(const Graph& body, const Variation& variation);

/// Writes a body's ops into this thread's trace, for a whole batch. A value that varies has the
/// batch as axis 0, in any layout; any other keeps its spec.
class BatchedBody {
 public:
  BatchedBody(const Graph& body, const TensorList& arguments, Variation variation, int64_t size);

  const Tensor& operator[](ValueId value) const { return values_[value]; }
  /// With the batch as axis 0, whether or not it varies.
  Tensor stacked(ValueId value) const;
  /// The sum over the batch of the node's result, if its op can give that without the stack.
  Tensor summed(const Node& node) const;

 private:
  TensorList inputs_of(const Node& node) const;
  Tensor by_rule(const Node& node, bool is_summed) const;
  TensorList outputs_of(const Node& node) const;
  TensorList one_by_one(const Node& node) const;
  TensorList scanned(const Node& node) const;
  TensorList branched(const Node& node) const;

  const Graph* body_;
  Variation varies_;
  int64_t size_;
  std::vector<Tensor> values_;
};

/// Whether the node is a map, or has one in its bodies.
bool has_map(const Node& node);

/// The pass. A map that cannot be batched stays a loop. It leaves dead code.
void batch_maps(Graph& graph);

}  // namespace tandem::detail
