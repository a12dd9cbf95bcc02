// The calls of the two attention ops, as their kernels and the exporter see them.
//
//   attention:          query, key, value, [mask], [positions] -> output, statistics
//   attention_gradient: query, key, value, output, statistics, upstream, [mask], [positions]
//                       -> the gradients of the first three
//
// The positions are checked i64s, 0-d or one for each index of axis 0. Every other operand is
// [batch...,heads,rows,columns], with the same batch axes, at any strides. The mask holds bools or
// floats. The statistics are each query's largest score and the reciprocal of its sum of
// exponentials, or two zeros if it sees no key. They are kept apart, as a huge score would round
// the logarithm of that sum away.
//
// The pass `fuse_attention` makes calls that stand for a plain softmax, on the CPU and with no
// gradient. Their inputs are: query, key, value, factor, [kept], [mask]. The factor has one column,
// and multiplies the queries. A score becomes 0 where the bools of `kept` are false, and then the
// floats of the mask are added, whatever they are.
#pragma once

#include "tandem/ops/internal/loops.h"
#include "tandem/ops/internal/strides.h"
#include "tandem/runtime/op.h"

namespace tandem::detail {

/// The last axis is at place 1. One that the spec lacks has a size of 1.
inline int64_t size_from_end(const Spec& spec, int place) {
  return place > spec.rank() ? 1 : spec.shape()[spec.rank() - place];
}

// NOLINTNEXTLINE(performance-enum-size): an attribute is a whole word
enum class Softmax : int64_t {
  of_seen_keys,  ///< As td::attention has it.
  plain,         ///< With NaN weights for a row of -inf.
  without_nan,   ///< The same, and then 0 in place of each NaN weight.
};

struct AttentionAttrs {
  double scale;
  int64_t is_causal;
  int64_t dtype;  ///< Of the output.
  Softmax softmax = Softmax::of_seen_keys;
};

/// A call of either op.
struct AttentionCall {
  enum Operand : uint8_t {
    query,
    key,
    value,
    output,
    statistics,
    upstream,
    mask,
    positions,
    factor,
    kept,
    query_gradient,
    key_gradient,
    value_gradient,
    operand_count
  };

  struct Layout {
    bool is_given = false, is_input = false;
    size_t index = 0;  ///< Among the inputs or the outputs.
    DType dtype = boolean;
    int64_t head = 0, row = 0, column = 0;  ///< Strides.
  };

  explicit AttentionCall(const KernelRequest& request);

  /// Null if the call has no such operand.
  void* address(const Buffers& buffers, int operand) const {
    const Layout& layout = layouts[operand];
    if (!layout.is_given) return nullptr;
    return layout.is_input ? const_cast<void*>(buffers.inputs[layout.index])
                           : buffers.outputs[layout.index];
  }

  std::array<Layout, operand_count> layouts;
  Loops batch;  ///< Its operands are numbered as above.
  int64_t key_heads, group, queries, keys, width, value_width;
  double scale;
  bool is_causal;
  Softmax softmax;
};

// These use simpler ops, and hold the whole matrix of scores.

/// A result of either op, other than the statistics.
Tensor attention_in_parts(const Op& op, TensorSpan inputs, const Attrs& attrs, size_t result);
/// The gradient of the mask, which has the shape of the scores, in a call of ops::attention.
Tensor attention_mask_gradient(const GradientCall& call);
/// The gradient rule of ops::attention_gradient.
void attention_second_gradient(GradientCall& call);

}  // namespace tandem::detail
