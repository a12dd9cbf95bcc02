// Transposes f32 matrices, four rows of the result at a time.
#include "tandem/ops/cpu/gemm/gemm.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/gemm/transpose.cpp"
#include "tandem/ops/cpu/vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

#if HWY_TARGET == HWY_SCALAR
void transpose_squares(const float* source, int64_t source_pitch, int64_t rows, int64_t columns,
                       float* target, int64_t pitch) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) target[(i * pitch) + j] = source[(j * source_pitch) + i];
  }
}
#else
// Four floats from every fourth line, side by side. Loading them so leaves shuffles only within
// 128 bits, which are the quick ones.
template <class D>
HWY_INLINE hn::Vec<D> load_fours(D d, const float* source, int64_t source_pitch) {
  if constexpr (hn::MaxLanes(D{}) == 4) {
    return hn::LoadU(d, source);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, hn::LoadU(half, source + (4 * source_pitch)), hn::LoadU(half, source));
  }
}

// A last square overlaps the one before it.
template <class D>
void transpose_by(D d, const float* source, int64_t source_pitch, int64_t rows, int64_t columns,
                  float* target, int64_t pitch) {
  constexpr int64_t side = hn::MaxLanes(D{});
  for (int64_t i = 0; i < rows; i += 4) {
    const int64_t row = std::min(i, rows - 4);
    for (int64_t j = 0; j < columns; j += side) {
      const int64_t column = std::min(j, columns - side);
      const float* from = source + (column * source_pitch) + row;
      std::array<hn::Vec<D>, 4> lines;
      for (auto& line : lines) line = load_fours(d, take_step(from, source_pitch), source_pitch);
      for (int round = 0; round < 2; ++round) {
        lines = {
            hn::InterleaveLower(d, lines[0], lines[2]), hn::InterleaveUpper(d, lines[0], lines[2]),
            hn::InterleaveLower(d, lines[1], lines[3]), hn::InterleaveUpper(d, lines[1], lines[3])};
      }
      float* to = target + (row * pitch) + column;
      for (const auto& line : lines) hn::StoreU(line, d, take_step(to, pitch));
    }
  }
}

void transpose_squares(const float* source, int64_t source_pitch, int64_t rows, int64_t columns,
                       float* target, int64_t pitch) {
  if (columns >= 8) {  // NOLINT(bugprone-branch-clone): alike only with narrow vectors
    transpose_by(hn::CappedTag<float, 8>(), source, source_pitch, rows, columns, target, pitch);
  } else {
    transpose_by(hn::CappedTag<float, 4>(), source, source_pitch, rows, columns, target, pitch);
  }
}
#endif

TANDEM_END_PER_TARGET

#if HWY_ONCE
void copy_transposed(const float* source, int64_t source_pitch, int64_t rows, int64_t columns,
                     float* target, int64_t pitch) {
  TANDEM_WIDEST(transpose_squares)(source, source_pitch, rows, columns, target, pitch);
}
#endif

}  // namespace tandem::cpu_backend
