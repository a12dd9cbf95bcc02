#pragma once

#include "tandem/runtime/tensor.h"

namespace tandem::detail {

/// `scaled_dot_product_attention` under a bool mask that shows every query at least one key, which
/// takes fewer ops.
Tensor attention_over(const Tensor& query, const Tensor& key, const Tensor& value,
                      const Tensor& is_seen);

}  // namespace tandem::detail
