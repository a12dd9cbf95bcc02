// A matmul of one row. It reads each element of B once, so memory bounds it and packing would only
// add to that. Several lines of B are read side by side, which draws more bandwidth than one
// stream.
#include "tandem/ops/cpu/gemm/gemm.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/gemm/matvec.cpp"
#include "tandem/ops/cpu/gemm/epilogue_vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

constexpr int64_t chunk_columns = 1024;
// A running sum joins the total after this many additions, so that long products round little.
constexpr int64_t run_length = 64;

// Sets each sum to `a` times one column of B. The columns are `pitch` apart.
template <int... Line>
HWY_INLINE void dot_columns(const float* a, const float* b, int64_t pitch, int64_t depth,
                            float* sums) {
  int64_t k = 0;
  const std::array<Vector, sizeof...(Line)> zeros{(static_cast<void>(Line), hn::Zero(Tag{}))...};
  auto total = zeros;
  while (k + lanes <= depth) {
    auto run = zeros;
    for (const int64_t end = std::min(depth, k + (run_length * lanes)); k + lanes <= end;
         k += lanes) {
      const Vector x = hn::LoadU(Tag{}, a + k);
      run = {hn::MulAdd(x, hn::LoadU(Tag{}, b + (Line * pitch) + k), run[Line])...};
    }
    total = {hn::Add(total[Line], run[Line])...};
  }
  ((sums[Line] = hn::GetLane(hn::SumOfLanes(Tag{}, total[Line]))), ...);
  for (; k < depth; ++k) ((sums[Line] += a[k] * b[(Line * pitch) + k]), ...);
}

// Adds rows of B, each times its element of `a`.
template <int... Line>
HWY_INLINE void add_rows(const float* a, const float* b, int64_t pitch, int64_t columns,
                         float* sums) {
  const std::array<Vector, sizeof...(Line)> x{hn::Set(Tag{}, a[Line])...};
  int64_t j = 0;
  for (; j + lanes <= columns; j += lanes) {
    Vector sum = hn::Zero(Tag{});
    ((sum = hn::MulAdd(x[Line], hn::LoadU(Tag{}, b + (Line * pitch) + j), sum)), ...);
    hn::StoreU(hn::Add(hn::LoadU(Tag{}, sums + j), sum), Tag{}, sums + j);
  }
  for (; j < columns; ++j) sums[j] += ((a[Line] * b[(Line * pitch) + j]) + ...);
}

void sum_rows(const float* a, const float* b, int64_t pitch, int64_t depth, int64_t columns,
              float* sums) {
  std::fill_n(sums, columns, 0.F);
  int64_t k = 0;
  for (; k + 8 <= depth; k += 8)
    add_rows<0, 1, 2, 3, 4, 5, 6, 7>(a + k, b + (k * pitch), pitch, columns, sums);
  for (; k < depth; ++k) add_rows<0>(a + k, b + (k * pitch), 0, columns, sums);
}

void sum_chunk(const float* a, MatrixView<float> b, int64_t depth, int64_t columns, float* sums) {
  if (b.row_stride == 1) {
    // Columns an eighth of the chunk apart, so that each stream runs on into its next column.
    const int64_t share = columns / 8;
    for (int64_t j = 0; j < share; ++j) {
      std::array<float, 8> dots;
      dot_columns<0, 1, 2, 3, 4, 5, 6, 7>(a, b.data + (j * b.column_stride),
                                          share * b.column_stride, depth, dots.data());
      for (int64_t line = 0; line < 8; ++line) sums[(line * share) + j] = dots[line];
    }
    for (int64_t j = 8 * share; j < columns; ++j)
      dot_columns<0>(a, b.data + (j * b.column_stride), 0, depth, sums + j);
    return;
  }
  constexpr int64_t rows = 8 * run_length;
  sum_rows(a, b.data, b.row_stride, std::min(rows, depth), columns, sums);
  for (int64_t k = rows; k < depth; k += rows) {
    std::array<float, chunk_columns> run;
    sum_rows(a + k, b.data + (k * b.row_stride), b.row_stride, std::min(rows, depth - k), columns,
             run.data());
    for (int64_t j = 0; j < columns; ++j) sums[j] += run[j];
  }
}

void multiply_one_row(const RowProduct& product) {
  std::array<float, chunk_columns> sums;
  const auto [data, row_stride, column_stride] = product.b;
  const int64_t end = product.columns.begin + product.columns.size;
  for (int64_t column = product.columns.begin; column < end; column += chunk_columns) {
    const int64_t count = std::min(chunk_columns, end - column);
    sum_chunk(product.a, {data + (column * column_stride), row_stride, column_stride},
              product.depth, count, sums.data());
    finish_row(sums.data(), count, product.finish, product.c, product.row_offset, column);
  }
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
void multiply(const RowProduct& product) { TANDEM_WIDEST(multiply_one_row)(product); }
#endif

}  // namespace tandem::cpu_backend
