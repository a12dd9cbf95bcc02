// The GEMM core's blocks for f64 and integers, through Eigen.
#include <Eigen/Core>

#include "tandem/ops/cpu/gemm/gemm.h"

namespace tandem::cpu_backend {
namespace {

constexpr int max_panel_width = 64;

// Tiles have a fixed capacity and multiply lazily, so Eigen allocates nothing.
template <class T>
void multiply_with_eigen(const Block<T>& block) {
  using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  using AnyStride = Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>;
  using Row = Eigen::Matrix<T, 1, Eigen::Dynamic, Eigen::RowMajor, 1, max_panel_width>;
  const Eigen::Map<const Matrix, 0, AnyStride> a(
      block.a.data, block.rows, block.depth, AnyStride(block.a.row_stride, block.a.column_stride));
  const int64_t width = panel_width();
  for (int64_t column = 0; column < block.columns; column += width) {
    const int64_t columns = std::min(width, block.columns - column);
    const Eigen::Map<const Matrix> panel(block.b + (column / width * block.panel_stride),
                                         block.depth, width);
    for (int64_t row = 0; row < block.rows; ++row) {
      const Row sums = a.row(row).lazyProduct(panel.leftCols(columns));
      const int64_t offset = block.row_offsets[row];
      for (int64_t j = 0; j < columns; ++j)
        block.c[offset + column + j] = block.finish(sums[j], offset, column + j);
    }
  }
}

}  // namespace

void multiply(const Block<double>& block) { multiply_with_eigen(block); }
void multiply(const Block<int32_t>& block) { multiply_with_eigen(block); }
void multiply(const Block<int64_t>& block) { multiply_with_eigen(block); }

}  // namespace tandem::cpu_backend
