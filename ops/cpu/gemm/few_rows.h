#pragma once

#include "tandem/runtime/dtype.h"

namespace tandem::cpu_backend {

/// Contiguous rows times contiguous columns, which may have 16 bits. The sums are row-major.
struct FewRows {
  static constexpr int64_t most = 8;

  const float* a;
  int64_t a_pitch;
  const void* b;
  int64_t b_pitch;
  DType b_dtype;
  int64_t rows, columns, depth;
  float* sums;
};
void multiply(const FewRows& product);

}  // namespace tandem::cpu_backend
