// The rewrites. Each keeps the spec of every value that survives, and is near-linear in nodes.
#pragma once

#include "tandem/graph/options.h"
#include "tandem/graph/passes/rewriter.h"

namespace tandem::passes {

/// If any value is on a device, puts all there. So a graph never waits for the host
/// between its kernels; the executor moves what enters and leaves it.
void place_on_one_device(Graph& graph);

/// Runs the passes that `options` enables, with the verifier after each, and on the bodies too.
void optimise(Graph& graph, const TraceOptions& options);

void run(Graph& graph, const std::function<void(Rewriter&)>& pass);

/// Drops what no exit needs. A node that may fail stays, so the graph throws where eager does.
void remove_dead_code(Rewriter& graph);

/// If the node is a loop or a branch, drops the outputs that nothing uses, and the inputs and the
/// parts of its bodies that only they need.
void remove_dead_operands(Rewriter& graph, NodeId id);

/// Moves the work that no step changes out of loops, and makes a capture of a carry that is only
/// passed on. It leaves dead operands.
void hoist_invariants(Rewriter& graph);

/// Merges nodes with the same op, attributes and inputs. It knows no algebra.
void merge_common_subexpressions(Rewriter& graph);

/// On the CPU, makes one attention op of a product, its scales and masks, a softmax and another
/// product, if nothing else reads what lies between them.
void fuse_attention(Rewriter& graph);

/// Where only a slice of a large value is read, such as a classifier's first token, computes only
/// that part of it, and of what it comes from.
void compute_only_slices(Rewriter& graph);

/// Makes one affine op of a batch norm that is written as a multiply and an add, with or without a
/// subtraction before them. It rounds as they do.
void join_affine(Rewriter& graph);

/// Makes an affine op, with invariant values for each channel, the epilogue of the contraction
/// before it. The product must have no other reader, and more than 16 bits.
void fold_batch_norm(Rewriter& graph);

/// Where the moments of a concat's piece are known, makes the concat's from those of its pieces.
void share_statistics(Rewriter& graph);

/// Makes a per-channel reduction of a convolution's output the last step of its epilogue.
void fuse_statistics(Rewriter& graph);

/// Moves a 1x1 convolution that only an unpadded average pool reads after the pool. In training, it
/// moves only the convolution's gradients, before the pool's.
void pool_before_pointwise(Rewriter& graph);

/// Moves invariant nodes to the prelude.
void fold_constants(Rewriter& graph);

/// Moves an affine op and a rectifier into the convolutions that read them, if the back end can,
/// and only those and the rectifier's gradient do.
void fuse_prologues(Rewriter& graph);

/// Moves elementwise nodes into the contraction that feeds them and nothing else.
void fuse_epilogues(Rewriter& graph);

/// On the CPU, runs pointwise, depthwise and other shallow convolutions with large results between
/// them as one kernel, a line at a time.
void chain_convolutions(Rewriter& graph);

/// On a device, where a convolution's epilogue is a bias, a fixed batch norm, a residual and a
/// ReLU, scales the filters in place of the product, and lets the ReLU turn NaN into 0.
void relax_convolutions(Rewriter& graph);

/// Moves a ReLU that only a max pool reads after the pool, and its gradient before the pool's.
void pool_before_relu(Rewriter& graph);

/// Runs the nodes that may fail as early as possible, because no Variable's buffer may be
/// overwritten until the last of them has passed. On a device each waits for all the work before
/// it.
void order_checks_first(Rewriter& graph);

/// Joins connected elementwise nodes of one shape and memory order into fused programs.
void fuse_elementwise(Rewriter& graph);

/// Runs a node that frees more than it makes, such as a weight's update, as early as it can: after
/// the other readers of what it frees, and after every node that may fail.
void run_releases_early(Rewriter& rewriter);

/// If more than `above_bytes` are held at the peak, repeats after it the elementwise nodes whose
/// results are held across it, provided that their inputs are held anyway.
void recompute_across_peak(Rewriter& rewriter, int64_t above_bytes);

/// Makes three or more concats that each add channels to the one before fill one tensor. All their
/// other readers must accept a slice.
void grow_concats_in_place(Rewriter& graph);

/// On the CPU, makes one procedure of each run of small nodes, whole loops included, and of the
/// large nodes around a reduction that share its rows. No pass can look inside one, so it is last.
void fuse_loops(Graph& graph, bool is_body = false);

/// On a device, makes one node of a reduction, the pointwise node that feeds it, and those that
/// work on its results. It is last there, for the same reason.
void fuse_reductions(Graph& graph);

}  // namespace tandem::passes
