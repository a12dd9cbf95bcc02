#include "tandem/ops/attention.h"

#include <cmath>

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/attention.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/matmul.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/softmax.h"
#include "tandem/ops/view.h"

namespace tandem {
namespace {

constexpr const char* name = "scaled_dot_product_attention";

// In the dtype of `a`. The kernel widens a 16-bit `b` itself, and no Autocast narrows either.
Tensor wide_product(const Tensor& a, const Tensor& b) { return apply(ops::matmul, {a, b}, {0}); }

// The keys that a mask shows. A float one is in the scores' dtype.
Tensor shown_by(const Tensor& mask) {
  if (is_float(mask.dtype())) return mask != -HUGE_VAL;
  if (mask.dtype() == boolean) return mask;
  return cast(detail::checked_indices(mask, {IndexRange::Reader::attention, 2}), boolean);
}

Tensor scores_of(const Tensor& query, const Tensor& key, const Tensor& value,
                 std::optional<double> scale) {
  if (std::min({query.rank(), key.rank(), value.rank()}) < 2 || query.size(-1) != key.size(-1) ||
      key.size(-2) != value.size(-2)) {
    fail("{}: got {}, {} and {}; pass [...,queries,width], [...,keys,width] and [...,keys,any]",
         name, query.spec(), key.spec(), value.spec());
  }
  for (const Tensor* operand : {&query, &key, &value}) detail::require_float(name, operand->spec());
  const DType wide = compute_dtype(detail::contraction_dtype(name, query, key, {}));
  const auto width = static_cast<double>(std::max<int64_t>(query.size(-1), 1));
  return wide_product(cast(query, wide) * scale.value_or(1 / std::sqrt(width)),
                      swapaxes(key, -1, -2));
}

Tensor weighted_sum(const Tensor& scores, const Tensor& value) {
  const DType dtype = detail::contraction_dtype(name, value, {}, {});
  return cast(wide_product(cast(softmax(scores), compute_dtype(dtype)), value), dtype);
}

}  // namespace

Tensor detail::attention_over(const Tensor& query, const Tensor& key, const Tensor& value,
                              const Tensor& is_seen) {
  return weighted_sum(where(is_seen, scores_of(query, key, value, {}), -HUGE_VAL), value);
}

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  Tensor scores = scores_of(query, key, value, options.scale);
  const DeviceScope beside(scores.device());
  Tensor is_seen;
  if (options.is_causal) is_seen = arange(key.size(-2)) <= expand_dims(arange(query.size(-2)), 1);
  if (!options.mask.defined())
    return weighted_sum(options.is_causal ? where(is_seen, scores, -HUGE_VAL) : scores, value);

  Tensor mask = options.mask.rank() == 0 ? expand_dims(options.mask, 0) : options.mask;
  if (!broadcast_shapes(mask.shape(), scores.shape())) {
    fail("{}: the mask {} does not suit the scores {}; it must broadcast to [...,queries,keys]",
         name, mask.spec(), scores.spec());
  }
  if (is_float(mask.dtype())) {
    mask = cast(mask, scores.dtype());
    scores += mask;
  }
  const Tensor is_shown = shown_by(mask).to(scores.device());
  is_seen = options.is_causal ? logical_and(is_seen, is_shown) : is_shown;
  // A query that sees no key gets finite scores, so that no NaN arises in either pass.
  const Tensor sees_any = any(is_seen, -1, true);
  const Tensor hidden = cast(where(sees_any, -HUGE_VAL, 0), scores.dtype());
  return where(sees_any, weighted_sum(where(is_seen, scores, hidden), value), 0);
}

}  // namespace tandem
