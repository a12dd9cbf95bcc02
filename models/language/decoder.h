// A decoder-only transformer with a cache, of which Llama and GPT-2 are two settings.
#pragma once

#include "tandem/models/nn/transformer.h"
#include "tandem/ops/activation.h"
#include "tandem/ops/rotary.h"

namespace tandem {

struct DecoderOptions {
  int64_t vocab_size = 0;
  int64_t max_positions = 0;
  int64_t width = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;  ///< Divides `heads`.
  int64_t head_width = 0;
  int64_t mlp_width = 0;
  Tensor (*activation)(const Tensor&) = silu;
  bool is_gated = true;
  bool has_rms_norms = true;  ///< Or else LayerNorms.
  double eps = 1e-5;
  bool has_attention_bias = false;
  bool has_mlp_bias = false;
  bool ties_head = false;
  /// The rotary embedding's, in radians a position. With none, positions have a learned table.
  std::vector<double> frequencies = {};
};

struct Decoder : nn::Module<Decoder> {
  using Cache = std::vector<nn::KeyValueCache>;

  struct Norm : nn::Module<Norm> {
    explicit Norm(const DecoderOptions& options);
    void members(nn::Members& m);
    Tensor forward(const Tensor& x) const;

    Variable weight;
    std::optional<Variable> bias;  ///< Only a LayerNorm has one.
    double eps;
  };

  struct Block : nn::Module<Block> {
    explicit Block(const DecoderOptions& options);
    void members(nn::Members& m);

    /// Every position goes into the cache, but only the last `kept` come out.
    Tensor forward(const Tensor& x, const nn::KeyValueCache& cache, const Tensor& begin,
                   const std::optional<Rotation>& rotation, int64_t kept) const;
    /// Its two halves.
    Tensor with_attention(const Tensor& x, const nn::KeyValueCache& cache, const Tensor& begin,
                          const std::optional<Rotation>& rotation, int64_t kept) const;
    Tensor with_mlp(const Tensor& x) const;

    DecoderOptions options;
    Norm attention_norm, mlp_norm;
    nn::Linear qkv;  ///< Gives queries, keys and values, side by side.
    nn::Linear out;
    nn::Linear up;  ///< If it is gated, it gives the gates first.
    nn::Linear down;
  };

  explicit Decoder(const DecoderOptions& options);
  void members(nn::Members& m);

  /// Reads `tokens` [batch,positions] into `cache`, and gives the last `kept` positions' states,
  /// as [batch,kept,width]. `begin` is the first position: one integer, or one for each row.
  Tensor forward(const Tensor& tokens, const Cache& cache, const Tensor& begin,
                 int64_t kept = 1) const;
  /// From states to the f32 logits of each one's successor.
  Tensor logits(const Tensor& states) const;

  Cache make_cache(int64_t batch, int64_t capacity, DType dtype = f32) const;

  DecoderOptions options;
  nn::Embedding token_embedding;
  /// What its columns were multiplied by, to suit a tied head that is quantised.
  std::optional<Variable> column_scales;
  std::optional<nn::Embedding> position_embedding;
  std::optional<Variable> frequencies;
  std::vector<Block> blocks;
  Norm norm;
  std::optional<nn::Linear> head;  ///< If there is none, the token embedding serves.
};

}  // namespace tandem
