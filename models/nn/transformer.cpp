#include "tandem/models/nn/transformer.h"

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/attention.h"
#include "tandem/ops/create.h"
#include "tandem/ops/index.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/norm.h"
#include "tandem/ops/view.h"

namespace tandem::nn {
namespace {

// Queries, keys and values, each [batch,heads,positions,width of a head].
std::array<Tensor, 3> project(const CausalSelfAttention& layer, const Tensor& x) {
  if (x.rank() != 3)
    fail("CausalSelfAttention: got {}; reshape it to [batch,positions,width]", x.spec());
  const int64_t heads = layer.heads;
  const Tensor all = swapaxes(
      reshape(layer.c_attn(x), {x.size(0), x.size(1), 3 * heads, x.size(2) / heads}), 1, 2);
  const auto part = [&](int64_t i) { return slice(all, 1, i * heads, (i + 1) * heads); };
  return {part(0), part(1), part(2)};
}

Tensor joined_heads(const Tensor& x) { return flatten(swapaxes(x, 1, 2), 2); }

}  // namespace

Embedding::Embedding(int64_t count, int64_t width, const EmbeddingOptions& options)
    : MatrixLayer(options.init({count, width}, options.dtype)) {}

LayerNorm::LayerNorm(int64_t width, const LayerNormOptions& options)
    : weight(init::constant({width}, 1, options.dtype)),
      bias(init::constant({width}, 0, options.dtype)),
      eps(options.eps) {}

void LayerNorm::members(Members& m) {
  m.precise("weight", weight);
  m.precise("bias", bias);
}

Tensor LayerNorm::forward(const Tensor& x) const { return layer_norm(x, weight, bias, eps); }

RMSNorm::RMSNorm(int64_t width, const RMSNormOptions& options)
    : weight(init::constant({width}, 1, options.dtype)), eps(options.eps) {}

Tensor RMSNorm::forward(const Tensor& x) const { return rms_norm(x, weight, eps); }

Tensor GELU::forward(const Tensor& x) const {
  return approximation == Approximation::tanh ? gelu_tanh(x) : gelu(x);
}

KeyValueCache KeyValueCache::of(int64_t batch, int64_t heads, int64_t capacity, int64_t width,
                                DType dtype) {
  const Shape shape{batch, heads, capacity, width};
  detail::require_float("KeyValueCache", Spec(dtype, shape));
  return {Variable(zeros(shape, dtype), false), Variable(zeros(shape, dtype), false)};
}

Tensor KeyValueCache::attend(const Tensor& query, const Tensor& key, const Tensor& value,
                             const Tensor& positions, std::optional<double> scale) const {
  // Checked here, so that a bad call writes neither Variable.
  const auto suits = [&](const Tensor& x, const Variable& stored, bool is_grouped) {
    if (x.rank() != 4 || stored.spec().rank() != 4 || !is_float(x.dtype())) return false;
    const Shape& room = stored.shape();
    const int64_t group = is_grouped && room[1] != 0 ? x.size(1) / room[1] : 1;
    return x.shape() == Shape{room[0], group * room[1], query.size(2), room[3]};
  };
  if (!suits(query, keys, true) || !suits(key, keys, false) || !suits(value, values, false)) {
    fail(
        "KeyValueCache: queries {}, keys {} and values {} do not suit a cache of {} and {}; pass "
        "floats [batch,heads,positions,width], with its heads or, for the queries, a multiple",
        query.spec(), key.spec(), value.spec(), keys.spec(), values.spec());
  }
  keys.assign_slice(2, positions, cast(key, keys.dtype()));
  values.assign_slice(2, positions, cast(value, values.dtype()));
  return attention(query, keys, values, {.scale = scale, .positions = positions});
}

CausalSelfAttention::CausalSelfAttention(int64_t width, int64_t heads, const LinearOptions& options)
    : c_attn(width, 3 * width, options), c_proj(width, width, options), heads(heads) {
  if (heads < 1 || width % heads != 0)
    fail("CausalSelfAttention: got {} heads for a width of {}; they must divide it", heads, width);
}

void CausalSelfAttention::members(Members& m) {
  m("c_attn", c_attn);
  m("c_proj", c_proj);
}

Tensor CausalSelfAttention::forward(const Tensor& x) const {
  const auto [query, key, value] = project(*this, x);
  return c_proj(joined_heads(attention(query, key, value, {.is_causal = true})));
}

Tensor CausalSelfAttention::forward(const Tensor& x, const KeyValueCache& cache,
                                    const Tensor& begin) const {
  const auto [query, key, value] = project(*this, x);
  return c_proj(joined_heads(cache.attend(query, key, value, begin)));
}

KeyValueCache CausalSelfAttention::make_cache(int64_t batch, int64_t capacity, DType dtype) const {
  const DeviceScope beside(c_proj.weight.spec().device());
  return KeyValueCache::of(batch, heads, capacity, c_proj.weight_shape()[0] / heads, dtype);
}

}  // namespace tandem::nn
