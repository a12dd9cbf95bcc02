// Products with a quantised matrix. Each row of the other operand is rounded to 8 bits, in the same
// blocks, so that a block's products are summed as integers and scaled once.
#pragma once

#include "tandem/ops/cpu/gemm/gemm.h"
#include "tandem/ops/internal/blocks.h"

namespace tandem::cpu_backend {

KernelPtr prepare_quantized_matmul(const KernelRequest& request);

/// One block of one row of the operand.
struct RoundedBlock {
  std::array<int8_t, blocks::block_columns> codes;
  float scale;
  int32_t first_sum;  ///< What the sum starts from, to cancel an offset in the matrix's codes.
};

/// Rows are rounded and multiplied in groups of up to this many, which lie block by block.
inline constexpr int64_t group_rows = 4;

struct QuantizedProduct {
  blocks::MatrixSize size;
  const uint8_t* codes;
  const BFloat16* scales;
  const RoundedBlock* rounded;
  int64_t rows;
  float* output;
};

/// The code for one format, on this CPU.
struct QuantizedRoutines {
  void (*round_group)(const float* values, int64_t rows, int64_t columns, RoundedBlock* target);
  void (*multiply)(const QuantizedProduct& product, Range panels);
};
QuantizedRoutines quantized_routines(DType codes);

}  // namespace tandem::cpu_backend
