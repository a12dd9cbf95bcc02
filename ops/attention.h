#pragma once

#include <optional>

#include "tandem/runtime/dispatch.h"

namespace tandem {

struct AttentionOptions {
  /// Broadcasts to [...,queries,keys]. A bool says which keys a query sees; a float is added to the
  /// scores. A query that sees no key gives NaN.
  Tensor mask = {};
  /// Query i sees the keys up to i.
  bool is_causal = false;
  /// By default, one over the root of the queries' width.
  std::optional<double> scale = std::nullopt;
};

/// `softmax(query key^T * scale) value`, for [...,queries,width], [...,keys,width] and
/// [...,keys,any].
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

}  // namespace tandem
