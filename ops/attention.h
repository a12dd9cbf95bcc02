#pragma once

#include <optional>

#include "tandem/runtime/dispatch.h"

namespace tandem {

struct AttentionOptions {
  /// Broadcasts to [...,queries,keys]. Bools, or the integers 0 and 1, say which keys a query sees.
  /// Floats are added to the scores, and -inf hides a key. A query that sees no key gives zeros.
  Tensor mask = {};
  /// Query i sees the keys up to i.
  bool is_causal = false;
  /// By default, one over the root of the queries' width.
  std::optional<double> scale = std::nullopt;
  /// Where the first query stands among the keys: one integer, or one for each row of the batch,
  /// which is axis 0. It implies `is_causal`: query i sees the keys up to `position + i`, which
  /// must exist. Keys and values past a row's last query are never read.
  Tensor positions = {};
};

/// `softmax(query key^T * scale) value`, for [...,queries,width], [...,keys,width] and
/// [...,keys,any], whose leading axes broadcast. In [batch,heads,...] operands, the keys and values
/// may have fewer heads than the queries: each then serves a group of consecutive ones.
///
/// It holds no matrix of scores, and reads its operands where they lie. They may be any mixture of
/// f16, bf16 and f32, which is computed on in f32 and rounded once, to the queries' dtype.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const AttentionOptions& options = {});

/// The same, by PyTorch's name.
inline Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key,
                                           const Tensor& value,
                                           const AttentionOptions& options = {}) {
  return attention(query, key, value, options);
}

namespace ops {
extern const Op attention, attention_gradient;
}  // namespace ops

}  // namespace tandem
