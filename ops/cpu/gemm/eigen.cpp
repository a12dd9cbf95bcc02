// The GEMM core's blocks for f64 and integers, through Eigen.
#include <Eigen/Core>

#include "tandem/ops/cpu/gemm/gemm.h"

namespace tandem::cpu_backend {

constexpr int max_panel_width = 64;

// Tiles have a fixed capacity and multiply lazily, so Eigen allocates nothing.
template <class T>
void multiply(const Block<T>& block) {
  using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  using AnyStride = Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>;
  using Row = Eigen::Matrix<T, 1, Eigen::Dynamic, Eigen::RowMajor, 1, max_panel_width>;
  const Eigen::Map<const Matrix, 0, AnyStride> a(
      block.a.data, block.size.rows, block.size.depth,
      AnyStride(block.a.row_stride, block.a.column_stride));
  const int64_t width = panel_width();
  for (int64_t column = 0; column < block.size.columns; column += width) {
    const int64_t columns = std::min(width, block.size.columns - column);
    const Eigen::Map<const Matrix> panel(block.b.first + (column / width * block.b.panel_stride),
                                         block.size.depth, width);
    for (int64_t row = 0; row < block.size.rows; ++row) {
      const Row sums = a.row(row).lazyProduct(panel.leftCols(columns));
      const int64_t offset = block.c.row_offsets[row];
      for (int64_t j = 0; j < columns; ++j)
        block.c.data[offset + column + j] = block.finish(sums[j], offset, column + j);
    }
  }
}

template void multiply(const Block<double>&);
template void multiply(const Block<int32_t>&);
template void multiply(const Block<int64_t>&);

}  // namespace tandem::cpu_backend
