// The rewrites. Each keeps the spec of every value that survives, and is near-linear in nodes.
#pragma once

#include "tandem/graph/graph.h"
#include "tandem/graph/options.h"

namespace tandem::passes {

/// If any value is on a device, puts all there, and returns it. So a graph never waits for the host
/// between its kernels; the executor moves what enters and leaves it.
void place_on_one_device(Graph& graph);

/// Runs the passes that `options` enables, with the verifier after each.
void optimise(Graph& graph, const TraceOptions& options);

/// Drops what no exit needs. A node that may fail stays, so the graph throws where eager does.
void remove_dead_code(Graph& graph);

/// Merges nodes with the same op, attributes and inputs. It knows no algebra.
void merge_common_subexpressions(Graph& graph);

/// Moves a per-channel `normalise` or `multiply_add` into the epilogue of the contraction before
/// it. The weight and the per-channel values must be invariant, and the product must have no other
/// reader, and more than 16 bits.
void fold_batch_norm(Graph& graph);

/// Moves a 1x1 convolution that only an unpadded average pool reads after the pool. In training, it
/// moves only the convolution's gradients, before the pool's.
void pool_before_pointwise(Graph& graph);

/// Moves invariant nodes to the prelude.
void fold_constants(Graph& graph);

/// Moves the steps that `Epilogue` lists, in its order, into the contraction that feeds them and
/// nothing else.
void fuse_epilogues(Graph& graph);

/// Moves such a batch norm and a ReLU into the 1x1 convolutions and weight gradients
/// that read them, if only those and the ReLU's gradient do.
void fuse_prologues(Graph& graph);

/// Moves a ReLU that only a max pool reads after the pool, and its gradient before the pool's.
void pool_before_relu(Graph& graph);

/// Runs the nodes that may fail as early as possible, because no Variable's buffer may be
/// overwritten until the last of them has passed. On a device each waits for all the work before
/// it.
void order_checks_first(Graph& graph);

/// Joins connected elementwise nodes of one shape and memory order into fused programs.
void fuse_elementwise(Graph& graph);

/// Runs a node that frees more than it makes, such as a weight's update, as early as it can: after
/// the other readers of what it frees, and after every node that may fail.
void run_releases_early(Graph& graph);

/// If more than `above_bytes` are held at the peak, repeats after it the elementwise nodes whose
/// results are held across it, provided that their inputs are held anyway.
void recompute_across_peak(Graph& graph, int64_t above_bytes);

/// Makes three or more concats that each add channels to the one before fill one tensor. All their
/// other readers must accept a slice.
void grow_concats_in_place(Graph& graph);

}  // namespace tandem::passes
