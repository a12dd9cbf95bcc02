// Products that pass over the zeros of A, which after a ReLU are half of it or more.
#pragma once

#include "tandem/ops/cpu/gemm/gemm.h"

namespace tandem::cpu_backend {

/// Fewer would not pay for bringing B into L1.
inline constexpr int64_t least_sparse_rows = 16;

/// Computes as many of the block's first columns as gain by it, and gives their count, which is
/// whole panels. Each sum takes its terms in the dense tile's order, so the results are the same.
int64_t multiply_sparse(const Block<float>& block);

/// What is left of the block after that.
inline Block<float> from_column(Block<float> block, int64_t column) {
  block.size.columns -= column;
  block.b.first += column / panel_width() * block.b.panel_stride;
  block.c.data += column;
  block.finish = block.finish.from_column(column);
  return block;
}

}  // namespace tandem::cpu_backend
