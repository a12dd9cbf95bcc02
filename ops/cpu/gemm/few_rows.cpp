// A few rows times an unpacked [out,in] weight. They would leave most lanes of the GEMM core idle,
// so here the vectors lie along the sums.
#include "tandem/ops/cpu/gemm/few_rows.h"

#include <algorithm>

#include "tandem/runtime/internal/rounding.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/gemm/few_rows.cpp"
#include "tandem/ops/cpu/stored_floats.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

constexpr int lines = 3;             // With four rows, their sums fill 12 of AVX2's registers.
constexpr int64_t run_depth = 1024;  // So that long sums round little, and the weights stay in L1.

// Adds each row's product with each line of B to its sum.
template <int Rows, class Weight>
void add_dots(const float* a, int64_t a_pitch, const std::array<const Weight*, lines>& b,
              int64_t depth, std::array<float, lines>* sums) {
  Vector runs[Rows][lines];
  for (auto& row : runs) std::ranges::fill(row, hn::Zero(Tag{}));
  int64_t k = 0;
  for (; k + lanes <= depth; k += lanes) {
    Vector weights[lines];
#pragma GCC unroll 4
    for (int i = 0; i < lines; ++i) {
      weights[i] = load_floats(Tag{}, b[i] + k);
      __builtin_prefetch(b[i] + k + depth, 0, 2);
    }
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      Vector x = hn::LoadU(Tag{}, a + (row * a_pitch) + k);
#if HWY_TARGET == HWY_AVX2
      asm("" : "+x"(x.raw));  // Or it would be loaded again for each line.
#endif
#pragma GCC unroll 4
      for (int i = 0; i < lines; ++i) runs[row][i] = hn::MulAdd(x, weights[i], runs[row][i]);
    }
  }
#pragma GCC unroll 4
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int i = 0; i < lines; ++i)
      sums[row][i] += hn::GetLane(hn::SumOfLanes(Tag{}, runs[row][i]));
  }
#pragma GCC unroll 1
  for (; k < depth; ++k) {
    for (int n = 0; n < Rows * lines; ++n)
      sums[n / lines][n % lines] += a[(n / lines * a_pitch) + k] * b[n % lines][k];
  }
}

template <class Weight>
void multiply_as(const FewRows& product) {
  static constexpr std::array groups{add_dots<1, Weight>, add_dots<2, Weight>, add_dots<3, Weight>,
                                     add_dots<4, Weight>};
  // Lines a third of the columns apart, so that each stream runs on into its next column.
  const int64_t share = ceil_div(product.columns, lines);
  for (int64_t first = 0; first < share; ++first) {
    std::array<int64_t, lines> columns;
    for (int i = 0; i < lines; ++i) columns[i] = std::min(first + (i * share), product.columns - 1);
    std::array<std::array<float, lines>, FewRows::most> sums{};
    for (int64_t k = 0; k < product.depth; k += run_depth) {
      std::array<const Weight*, lines> b;
      for (int i = 0; i < lines; ++i)
        b[i] = static_cast<const Weight*>(product.b) + (columns[i] * product.b_pitch) + k;
      for (int64_t row = 0; row < product.rows; row += 4) {
        groups[std::min<int64_t>(product.rows - row, 4) - 1](
            product.a + (row * product.a_pitch) + k, product.a_pitch, b,
            std::min(run_depth, product.depth - k), &sums[row]);
      }
    }
    for (int64_t row = 0; row < product.rows; ++row) {
      for (int i = 0; i < lines; ++i)
        product.sums[(row * product.columns) + columns[i]] = sums[row][i];
    }
  }
}

void multiply_few_rows(const FewRows& product) {
  (product.b_dtype == f32    ? multiply_as<float>
   : product.b_dtype == bf16 ? multiply_as<BFloat16>
                             : multiply_as<Half>)(product);
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
void multiply(const FewRows& product) { TANDEM_WIDEST(multiply_few_rows)(product); }
#endif

}  // namespace tandem::cpu_backend
