#include "tandem/models/language/internal/balancer.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/index.h"
#include "tandem/ops/math.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::detail {
namespace {

// Each column's mean share of a row's squares, over the geometric mean of those, which a few large
// ones hardly move. None is taken for negligible.
Tensor column_energies(const Tensor& rows) {
  const Tensor squares = rows * rows;
  const Tensor shares = mean(squares / (expand_dims(mean(squares, {1}), 1) + 1e-30), {0}) + 1e-9;
  return (shares / exp(mean(log(shares)))) + 1e-5;
}

}  // namespace

Balancer::Balancer(const Decoder& model, const Tensor& vectors) {
  constexpr int64_t most_tokens = 64;
  constexpr int64_t scattering_step = 397;
  std::vector<int64_t> ids(std::min(most_tokens, model.options.max_positions));
  const int64_t count = std::ssize(ids);
  for (int64_t i = 0; i < count; ++i) ids[i] = (i + 1) * scattering_step % vectors.size(0);
  states_ = embedding(tensor(ids, {1, count}), vectors);
  if (model.position_embedding) states_ = states_ + (*model.position_embedding)(arange(count));
  if (model.frequencies) rotation_.emplace(tensor(0), count, *model.frequencies);
}

Tensor Balancer::column_scales(const Decoder::Norm& norm, const Tensor& matrix) const {
  constexpr int64_t most_rows = 256;
  const int64_t rows = matrix.size(0);
  const int64_t count = states_.size(1);
  // The first position's state is unlike any other's.
  const Tensor inputs = slice(squeeze(norm(states_), 0), 0, count > 1 ? 1 : 0, count);
  const Tensor sample = cast(slice(matrix, 0, 0, rows, 1 + (rows / most_rows)), f32);
  // Both sides then have the same spread of magnitudes.
  const Tensor scales = sqrt(sqrt(column_energies(inputs) / column_energies(sample)));
  norm.weight.assign(norm.weight / scales);
  if (norm.bias) norm.bias->assign(*norm.bias / scales);
  return scales;
}

void Balancer::pass_attention(const Decoder::Block& block) {
  const int64_t count = states_.size(1);
  const auto cache =
      nn::KeyValueCache::of(1, block.options.key_heads, count, block.options.head_width);
  states_ = block.with_attention(states_, cache, tensor(0), rotation_, count);
}

}  // namespace tandem::detail
