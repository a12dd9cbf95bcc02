#include "tandem/models/zoo/gpt.h"

#include <cmath>

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::zoo {
namespace {

using namespace nn;

constexpr double spread = 0.02;

Tensor small_normal(const Shape& shape, DType dtype) { return init::normal(shape, spread, dtype); }

void initialise(const Linear& layer, double stddev) {
  layer.weight.assign(init::normal(layer.weight.shape(), stddev, f32));
  if (layer.bias) layer.bias->assign(init::constant(layer.bias->shape(), 0, f32));
}

void require_tokens(const Tensor& tokens, const Embedding& positions) {
  if (tokens.rank() != 2 || tokens.size(1) > positions.weight_shape()[0]) {
    fail("Gpt: got {}; pass tokens [batch,positions], with at most {} positions", tokens.spec(),
         positions.weight_shape()[0]);
  }
}

Tensor first_positions(int64_t count, const Embedding& table) {
  const DeviceScope beside(table.weight.spec().device());
  return arange(count);
}

}  // namespace

Gpt::Block::Block(const GptOptions& options)
    : ln_1(options.width),
      ln_2(options.width),
      attn(options.width, options.heads),
      c_fc(options.width, 4 * options.width),
      c_proj(4 * options.width, options.width) {
  // What is added to the residual stream shrinks with the number of additions.
  const double residual = spread / std::sqrt(2 * static_cast<double>(options.layers));
  initialise(attn.c_attn, spread);
  initialise(attn.c_proj, residual);
  initialise(c_fc, spread);
  initialise(c_proj, residual);
}

void Gpt::Block::members(Members& m) {
  m("ln_1", ln_1);
  m("attn", attn);
  m("ln_2", ln_2);
  m("mlp.c_fc", c_fc);
  m("mlp.c_proj", c_proj);
}

template <class... Cached>
Tensor Gpt::Block::forward(const Tensor& x, const Cached&... cached) const {
  const Tensor attended = x + attn(ln_1(x), cached...);
  return attended + c_proj(gelu_tanh(c_fc(ln_2(attended))));
}

template Tensor Gpt::Block::forward(const Tensor&) const;
template Tensor Gpt::Block::forward(const Tensor&, const KeyValueCache&, const Tensor&) const;

Gpt::Gpt(const GptOptions& options)
    : wte(options.vocab_size, options.width, {.init = small_normal}),
      wpe(options.max_positions, options.width, {.init = small_normal}),
      ln_f(options.width) {
  for (int64_t i = 0; i < options.layers; ++i) h.emplace_back(options);
}

void Gpt::members(Members& m) {
  m("wte", wte);
  m("wpe", wpe);
  m("h", h);
  m("ln_f", ln_f);
}

Tensor Gpt::forward(const Tensor& tokens) const {
  require_tokens(tokens, wpe);
  Tensor x = wte(tokens) + wpe(first_positions(tokens.size(1), wpe));
  for (const Block& block : h) x = block(x);
  return wte.logits(ln_f(x));
}

Tensor Gpt::forward(const Tensor& tokens, const Cache& cache, const Tensor& begin) const {
  require_tokens(tokens, wpe);
  if (cache.size() != h.size())
    fail("Gpt: the cache has {} layer(s), not {}; use make_cache", cache.size(), h.size());
  const Tensor starts =
      detail::checked_slice_offset(begin, tokens.size(1), wpe.weight_shape()[0], tokens.size(0));
  const Tensor offsets = first_positions(tokens.size(1), wpe);
  Tensor x = wte(tokens) + wpe(expand_dims(starts, -1).to(offsets.device()) + offsets);
  for (size_t i = 0; i < h.size(); ++i) x = h[i](x, cache[i], begin);
  return wte.logits(ln_f(x));
}

Gpt::Cache Gpt::make_cache(int64_t batch, DType dtype) const {
  Cache cache;
  for (const Block& block : h)
    cache.push_back(block.attn.make_cache(batch, wpe.weight_shape()[0], dtype));
  return cache;
}

}  // namespace tandem::zoo
