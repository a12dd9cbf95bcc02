// GPT-2's structure (Radford et al., 2019), with its tensor names. Dense weights are [out,in].
#pragma once

#include "tandem/models/nn/transformer.h"

namespace tandem::zoo {

/// By default, those of `gpt-tiny`.
struct GptOptions {
  int64_t vocab_size = 256;
  int64_t max_positions = 128;
  int64_t width = 128;
  int64_t layers = 4;
  int64_t heads = 4;
};

struct Gpt : nn::Module<Gpt> {
  using Cache = std::vector<nn::KeyValueCache>;

  struct Block : nn::Module<Block> {
    explicit Block(const GptOptions& options);
    void members(nn::Members& m);

    /// `cached` is nothing, or the layer's cache and the first position.
    template <class... Cached>
    Tensor forward(const Tensor& x, const Cached&... cached) const;

    nn::LayerNorm ln_1, ln_2;
    nn::CausalSelfAttention attn;
    nn::Linear c_fc, c_proj;
  };

  explicit Gpt(const GptOptions& options = {});
  void members(nn::Members& m);

  /// From tokens [batch,positions] to the logits of each one's successor.
  Tensor forward(const Tensor& tokens) const;

  /// The same for the positions from `begin` on, after those that `cache` has seen. It is one
  /// integer, or one for each row of the batch. One trace serves every `begin`.
  Tensor forward(const Tensor& tokens, const Cache& cache, const Tensor& begin) const;

  Cache make_cache(int64_t batch, DType dtype = f32) const;

  nn::Embedding wte, wpe;  ///< Of tokens and of positions. The first also gives the logits.
  std::vector<Block> h;
  nn::LayerNorm ln_f;
};

}  // namespace tandem::zoo
