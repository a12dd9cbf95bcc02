#include "tandem/ops/attention.h"

#include <cmath>

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/matmul.h"
#include "tandem/ops/softmax.h"
#include "tandem/ops/view.h"

namespace tandem {

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  if (std::min({query.rank(), key.rank(), value.rank()}) < 2 || query.size(-1) != key.size(-1) ||
      key.size(-2) != value.size(-2)) {
    fail(
        "scaled_dot_product_attention: got {}, {} and {}; pass [...,queries,width], "
        "[...,keys,width] and [...,keys,any]",
        query.spec(), key.spec(), value.spec());
  }
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
  Tensor scores = detail::widened(matmul(query, swapaxes(key, -1, -2))) * scale;
  if (options.is_causal) {
    const DeviceScope beside(scores.device());
    const Tensor is_past = arange(key.size(-2)) <= expand_dims(arange(query.size(-2)), 1);
    scores = where(is_past, scores, -HUGE_VAL);
  }
  if (const Tensor& mask = options.mask; mask.defined())
    scores = mask.dtype() == boolean ? where(mask, scores, -HUGE_VAL) : scores + mask;
  return matmul(cast(softmax(scores), value.dtype()), value);
}

}  // namespace tandem
