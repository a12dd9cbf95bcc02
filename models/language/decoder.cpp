#include "tandem/models/language/decoder.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {

Decoder::Norm::Norm(const DecoderOptions& options)
    : weight(nn::init::constant({options.width}, 1, f32)), eps(options.eps) {
  if (!options.has_rms_norms) bias.emplace(nn::init::constant({options.width}, 0, f32));
}

void Decoder::Norm::members(nn::Members& m) {
  m.precise("weight", weight);
  if (bias) m.precise("bias", *bias);
}

Tensor Decoder::Norm::forward(const Tensor& x) const {
  return bias ? layer_norm(x, weight, *bias, eps) : rms_norm(x, weight, eps);
}

Decoder::Block::Block(const DecoderOptions& options)
    : options(options),
      attention_norm(options),
      mlp_norm(options),
      qkv(options.width, (options.heads + (2 * options.key_heads)) * options.head_width,
          {.bias = options.has_attention_bias}),
      out(options.heads * options.head_width, options.width, {.bias = options.has_attention_bias}),
      up(options.width, (options.is_gated ? 2 : 1) * options.mlp_width,
         {.bias = options.has_mlp_bias}),
      down(options.mlp_width, options.width, {.bias = options.has_mlp_bias}) {}

void Decoder::Block::members(nn::Members& m) {
  m("attention_norm", attention_norm);
  m("qkv", qkv);
  m("out", out);
  m("mlp_norm", mlp_norm);
  m("up", up);
  m("down", down);
}

Tensor Decoder::Block::forward(const Tensor& x, const nn::KeyValueCache& cache, const Tensor& begin,
                               const std::optional<Rotation>& rotation, int64_t kept) const {
  return with_mlp(with_attention(x, cache, begin, rotation, kept));
}

Tensor Decoder::Block::with_attention(const Tensor& x, const nn::KeyValueCache& cache,
                                      const Tensor& begin, const std::optional<Rotation>& rotation,
                                      int64_t kept) const {
  const int64_t positions = x.size(1);
  const int64_t turned_heads = options.heads + options.key_heads;
  const int64_t all_heads = turned_heads + options.key_heads;
  const Tensor all = swapaxes(
      reshape(qkv(attention_norm(x)), {x.size(0), positions, all_heads, options.head_width}), 1, 2);
  Tensor turned = slice(all, 1, 0, turned_heads);
  if (rotation) turned = rotary_embedding(turned, *rotation);
  const Tensor attended = cache.attend(slice(turned, 1, 0, options.heads),
                                       slice(turned, 1, options.heads, turned_heads),
                                       slice(all, 1, turned_heads, all_heads), begin);

  const auto last = [&](const Tensor& y) {
    return kept == positions ? y : slice(y, 1, positions - kept, positions);
  };
  return last(x) + out(flatten(last(swapaxes(attended, 1, 2)), 2));
}

Tensor Decoder::Block::with_mlp(const Tensor& x) const {
  const Tensor wide = up(mlp_norm(x));
  if (!options.is_gated) return x + down(options.activation(wide));
  const std::vector<Tensor> halves = split(wide, 2, 2);
  return x + down(options.activation(halves[0]) * halves[1]);
}

Decoder::Decoder(const DecoderOptions& options)
    : options(options), token_embedding(options.vocab_size, options.width), norm(options) {
  if (options.frequencies.empty()) {
    position_embedding.emplace(options.max_positions, options.width);
  } else {
    frequencies.emplace(cast(tensor(options.frequencies), f32), false);
  }
  for (int64_t i = 0; i < options.layers; ++i) blocks.emplace_back(options);
  if (!options.ties_head)
    head.emplace(options.width, options.vocab_size, nn::LinearOptions{.bias = false});
}

void Decoder::members(nn::Members& m) {
  m("token_embedding", token_embedding);
  if (column_scales) m.buffer("column_scales", *column_scales);
  m("position_embedding", position_embedding);
  if (frequencies) m.buffer("frequencies", *frequencies);
  m("blocks", blocks);
  m("norm", norm);
  m("head", head);
}

Tensor Decoder::forward(const Tensor& tokens, const Cache& cache, const Tensor& begin,
                        int64_t kept) const {
  if (tokens.rank() != 2 || kept < 1 || kept > tokens.size(1)) {
    fail("Decoder: got {}, to keep {}; pass tokens [batch,positions], and keep 1 to all of those",
         tokens.spec(), kept);
  }
  if (cache.size() != blocks.size())
    fail("Decoder: the cache has {} layer(s), not {}; use make_cache", cache.size(), blocks.size());
  const DeviceScope beside(norm.weight.spec().device());
  const int64_t positions = tokens.size(1);
  Tensor x = token_embedding(tokens);
  if (column_scales) x = x / *column_scales;
  if (position_embedding)
    x = x + (*position_embedding)(reshape(begin, {-1, 1}) + arange(positions));
  std::optional<Rotation> rotation;
  if (frequencies) rotation.emplace(begin, positions, *frequencies);
  for (size_t i = 0; i < blocks.size(); ++i)
    x = blocks[i](x, cache[i], begin, rotation, i + 1 == blocks.size() ? kept : positions);
  return norm(x);
}

Tensor Decoder::logits(const Tensor& states) const {
  const NameScope name("head");
  return cast(head ? head->forward(states) : token_embedding.logits(states), f32);
}

Decoder::Cache Decoder::make_cache(int64_t batch, int64_t capacity, DType dtype) const {
  const DeviceScope beside(norm.weight.spec().device());
  Cache cache;
  while (cache.size() < blocks.size()) {
    cache.push_back(
        nn::KeyValueCache::of(batch, options.key_heads, capacity, options.head_width, dtype));
  }
  return cache;
}

}  // namespace tandem
