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
};

/// `softmax(query key^T * scale) value`, for [...,queries,width], [...,keys,width] and
/// [...,keys,any]. 16-bit operands are computed on in f32, and the result is rounded once.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

}  // namespace tandem
