// The layers of a transformer. Sequences are [batch,positions,width].
#pragma once

#include "tandem/models/nn/layers.h"

namespace tandem::nn {

struct EmbeddingOptions {
  init::Initializer init = init::standard_normal;
  DType dtype = f32;
};

/// Its weight is [count,width].
struct Embedding : Module<Embedding>, MatrixLayer {
  Embedding(int64_t count, int64_t width, const EmbeddingOptions& options = {});
  void members(Members& m) { m.matrix(*this); }
  Tensor forward(const Tensor& ids) const { return rows(ids); }
  /// `x weight^T`: an output layer that shares the weight.
  Tensor logits(const Tensor& x) const { return product(x); }
};

struct LayerNormOptions {
  double eps = 1e-5;
  DType dtype = f32;
};

/// Normalises the last axis.
struct LayerNorm : Module<LayerNorm> {
  explicit LayerNorm(int64_t width, const LayerNormOptions& options = {});
  void members(Members& m);
  Tensor forward(const Tensor& x) const;

  Variable weight, bias;
  double eps;
};

struct RMSNormOptions {
  double eps = 1e-6;
  DType dtype = f32;
};

/// Divides the last axis by its root mean square, and scales it.
struct RMSNorm : Module<RMSNorm> {
  explicit RMSNorm(int64_t width, const RMSNormOptions& options = {});
  void members(Members& m) { m.precise("weight", weight); }
  Tensor forward(const Tensor& x) const;

  Variable weight;
  double eps;
};

struct GELU : Module<GELU> {
  enum class Approximation : uint8_t { none, tanh };

  explicit GELU(Approximation approximation = Approximation::none) : approximation(approximation) {}
  Tensor forward(const Tensor& x) const;

  Approximation approximation;
};

/// What one attention layer has seen, as [batch,heads,capacity,width of a head]. Its size is fixed,
/// so one trace decodes every position.
struct KeyValueCache {
  /// An empty one, on the default device. Its dtype need not be the model's.
  static KeyValueCache of(int64_t batch, int64_t heads, int64_t capacity, int64_t width,
                          DType dtype = f32);

  /// Writes `key` and `value` from `positions` on, which is one integer, or one for each row of the
  /// batch. Then each query attends to its own position and to those before it. All three are
  /// [batch,heads,positions,width of a head], and the queries' heads may be a multiple of the
  /// cache's. It costs what a row holds, whatever the capacity. No gradient reaches the cache.
  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value,
                const Tensor& positions, std::optional<double> scale = std::nullopt) const;

  Variable keys, values;
};

/// Each position attends to itself and to those before it. The names are GPT-2's.
struct CausalSelfAttention : Module<CausalSelfAttention> {
  CausalSelfAttention(int64_t width, int64_t heads, const LinearOptions& options = {});
  void members(Members& m);
  Tensor forward(const Tensor& x) const;

  /// For the positions from `begin` on, which is one integer, or one for each row of the batch.
  /// They are written to `cache`, which holds the ones before. No gradient flows through it.
  Tensor forward(const Tensor& x, const KeyValueCache& cache, const Tensor& begin) const;

  KeyValueCache make_cache(int64_t batch, int64_t capacity, DType dtype = f32) const;

  Linear c_attn;  ///< Gives queries, keys and values, side by side.
  Linear c_proj;
  int64_t heads;
};

}  // namespace tandem::nn
