// Transposes f32 matrices in squares of four.
#include "tandem/ops/cpu/gemm/gemm.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/gemm/transpose.cpp"
#include "tandem/ops/cpu/vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

void transpose_squares(const float* source, int64_t source_pitch, int64_t rows, int64_t columns,
                       float* target, int64_t pitch) {
  const hn::CappedTag<float, 4> d;
  constexpr int64_t side = hn::MaxLanes(d);
  // A last square overlaps the one before it.
  for (int64_t i = 0; i < rows; i += side) {
    const int64_t row = std::min(i, rows - side);
    for (int64_t j = 0; j < columns; j += 4) {
      const int64_t column = std::min(j, columns - 4);
      const float* from = source + (column * source_pitch) + row;
      std::array<float, 4 * side> square;
      hn::StoreInterleaved4(hn::LoadU(d, from), hn::LoadU(d, from + source_pitch),
                            hn::LoadU(d, from + (2 * source_pitch)),
                            hn::LoadU(d, from + (3 * source_pitch)), d, square.data());
      for (int64_t k = 0; k < side; ++k)
        std::memcpy(target + ((row + k) * pitch) + column, &square[4 * k], 4 * sizeof(float));
    }
  }
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
void copy_transposed(const float* source, int64_t source_pitch, int64_t rows, int64_t columns,
                     float* target, int64_t pitch) {
  TANDEM_WIDEST(transpose_squares)(source, source_pitch, rows, columns, target, pitch);
}
#endif

}  // namespace tandem::cpu_backend
