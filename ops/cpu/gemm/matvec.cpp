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

// Two vectors' worth of weights, and of the values that they multiply, in matching lanes. bf16
// widens quickest as its even and its odd elements.
template <class Weight>
HWY_INLINE std::array<Vector, 2> load_weights(const Weight* b) {
  if constexpr (std::is_same_v<Weight, BFloat16>) {
    const hn::RebindToUnsigned<Tag> words;
    const auto pairs = hn::LoadU(words, reinterpret_cast<const uint32_t*>(b));
    return {hn::BitCast(Tag{}, hn::ShiftLeft<16>(pairs)),
            hn::BitCast(Tag{}, hn::And(pairs, hn::Set(words, 0xffff'0000U)))};
  } else {
    return {load_floats(Tag{}, b), load_floats(Tag{}, b + lanes)};
  }
}

template <class Weight>
HWY_INLINE std::array<Vector, 2> load_values(const float* a) {
  if constexpr (std::is_same_v<Weight, BFloat16>) {
    std::array<Vector, 2> values;
    hn::LoadInterleaved2(Tag{}, a, values[0], values[1]);
    return values;
  } else {
    return load_weights(a);
  }
}

HWY_INLINE Vector with_products(Vector sum, const std::array<Vector, 2>& x,
                                const std::array<Vector, 2>& weights) {
  return hn::MulAdd(x[1], weights[1], hn::MulAdd(x[0], weights[0], sum));
}

// Sets each sum to `a` times one column of B. The columns are `pitch` apart.
template <int... Line, class Weight>
HWY_INLINE void dot_columns(const float* a, const Weight* b, int64_t pitch, int64_t depth,
                            float* sums) {
  int64_t k = 0;
  const std::array<Vector, sizeof...(Line)> zeros{(static_cast<void>(Line), hn::Zero(Tag{}))...};
  auto total = zeros;
  while (k + (2 * lanes) <= depth) {
    auto run = zeros;
    for (const int64_t end = std::min(depth, k + (run_length * lanes)); k + (2 * lanes) <= end;
         k += 2 * lanes) {
      const std::array<Vector, 2> x = load_values<Weight>(a + k);
      run = {with_products(run[Line], x, load_weights(b + (Line * pitch) + k))...};
    }
    total = {hn::Add(total[Line], run[Line])...};
  }
  if constexpr (std::is_same_v<Weight, float>) {
    if (k + lanes <= depth) {
      const Vector x = hn::LoadU(Tag{}, a + k);
      total = {hn::MulAdd(x, hn::LoadU(Tag{}, b + (Line * pitch) + k), total[Line])...};
      k += lanes;
    }
  }
  ((sums[Line] = hn::GetLane(hn::SumOfLanes(Tag{}, total[Line]))), ...);
  for (; k < depth; ++k) ((sums[Line] += a[k] * b[(Line * pitch) + k]), ...);
}

template <class Weight>
void dot_chunk(const float* a, const Weight* b, int64_t pitch, int64_t depth, int64_t columns,
               float* sums) {
  // Columns an eighth of the chunk apart, so that each stream runs on into its next column.
  const int64_t share = columns / 8;
  for (int64_t j = 0; j < share; ++j) {
    std::array<float, 8> dots;
    dot_columns<0, 1, 2, 3, 4, 5, 6, 7>(a, b + (j * pitch), share * pitch, depth, dots.data());
    for (int64_t line = 0; line < 8; ++line) sums[(line * share) + j] = dots[line];
  }
  for (int64_t j = 8 * share; j < columns; ++j)
    dot_columns<0>(a, b + (j * pitch), 0, depth, sums + j);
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

template <class Weight>
void sum_chunk(const RowProduct& product, Range columns, float* sums) {
  const auto [data, row_stride, column_stride] = product.b;
  const Weight* b = static_cast<const Weight*>(data) + (columns.begin * column_stride);
  const float* a = product.a;
  const int64_t depth = product.depth;
  if (row_stride == 1) {
    dot_chunk(a, b, column_stride, depth, columns.size, sums);
  } else if constexpr (std::is_same_v<Weight, float>) {
    constexpr int64_t rows = 8 * run_length;
    sum_rows(a, b, row_stride, std::min(rows, depth), columns.size, sums);
    for (int64_t k = rows; k < depth; k += rows) {
      std::array<float, chunk_columns> run;
      sum_rows(a + k, b + (k * row_stride), row_stride, std::min(rows, depth - k), columns.size,
               run.data());
      for (int64_t j = 0; j < columns.size; ++j) sums[j] += run[j];
    }
  }
}

void multiply_one_row(const RowProduct& product) {
  std::array<float, chunk_columns> sums;
  const auto sum = product.b_dtype == f32    ? sum_chunk<float>
                   : product.b_dtype == bf16 ? sum_chunk<BFloat16>
                                             : sum_chunk<Half>;
  const int64_t end = product.columns.begin + product.columns.size;
  for (int64_t column = product.columns.begin; column < end; column += chunk_columns) {
    const int64_t count = std::min(chunk_columns, end - column);
    sum(product, {column, count}, sums.data());
    finish_row(sums.data(), count, product.finish, product.c, product.row_offset, column);
  }
}

void finish_each_row(MatrixView<float> sums, std::span<const int64_t> row_offsets, Range columns,
                     const Finish<float>& finish, float* output) {
  for (const int64_t offset : row_offsets)
    finish_row(take_step(sums.data, sums.row_stride), columns.size, finish, output, offset,
               columns.begin);
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
void multiply(const RowProduct& product) { TANDEM_WIDEST(multiply_one_row)(product); }

void finish_rows(MatrixView<float> sums, std::span<const int64_t> row_offsets, Range columns,
                 const Finish<float>& finish, float* output) {
  TANDEM_WIDEST(finish_each_row)(sums, row_offsets, columns, finish, output);
}
#endif

}  // namespace tandem::cpu_backend
