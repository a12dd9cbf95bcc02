// Chooses a matrix's codes and scales.
#include <cmath>

#include "tandem/ops/cpu/tasks.h"
#include "tandem/ops/internal/blocks.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/quantized.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem {
namespace {

using namespace blocks;

// One number for each row of a panel, so that every loop below runs along a vector.
using ByRow = std::array<float, panel_rows>;
using Block = std::array<ByRow, block_columns>;

struct CodeRange {
  float least, most;

  /// The nearest code, or `least` for NaN.
  float nearest(float value) const {
    constexpr float rounder = 0x1.8p23F;
    value = value > least ? value : least;
    return ((value < most ? value : most) + rounder) - rounder;
  }
};
constexpr CodeRange q8_range{-127, 127};
constexpr CodeRange q4_range{-q4_offset, q4_offset - 1};

template <class T>
Block read_block(const Spec& spec, const void* data, int64_t first_row, int64_t first_column) {
  Block block{};
  const int64_t rows = std::min(panel_rows, spec.shape()[0] - first_row);
  const int64_t columns = std::min(block_columns, spec.shape()[1] - first_column);
  const int64_t step = spec.strides()[1];
  for (int64_t row = 0; row < rows; ++row) {
    const T* values = static_cast<const T*>(data) + ((first_row + row) * spec.strides()[0]) +
                      (first_column * step);
    for (int64_t column = 0; column < columns; ++column) block[column][row] = values[column * step];
  }
  return block;
}

// Each row's value of the largest magnitude, or NaN if any is not finite.
ByRow extremes_of(const Block& block) {
  ByRow extremes{};
  ByRow faults{};
  for (const ByRow& values : block) {
    for (int64_t row = 0; row < panel_rows; ++row) {
      extremes[row] = std::abs(values[row]) > std::abs(extremes[row]) ? values[row] : extremes[row];
      faults[row] += values[row] * 0;
    }
  }
  for (int64_t row = 0; row < panel_rows; ++row) extremes[row] += faults[row];
  return extremes;
}

void write_block(const Block& block, Quantization format, uint8_t* codes, BFloat16* scales) {
  ByRow steps = extremes_of(block);
  for (int64_t row = 0; row < panel_rows; ++row) {
    // A q8 scale that was rounded down would clip the extreme. A q4 scale of least squared error
    // would too, which costs a trained model more than it gains.
    scales[row] = BFloat16(format == q4 ? steps[row] / q4_range.least
                                        : std::abs(steps[row]) * ((1 + 0x1p-8F) / q8_range.most));
    steps[row] = scales[row] != 0 ? scales[row] : 1.F;
  }
  const CodeRange range = format == q4 ? q4_range : q8_range;
  const int64_t lines = lines_of(format == q4 ? u8 : i8);
  std::fill_n(codes, lines * line_bytes, 0);
  for (int64_t column = 0; column < block_columns; ++column) {
    const int offset = format == q4 ? q4_offset : 0;
    const unsigned shift = column < lines * lane_codes ? 0 : 4;
    std::array<unsigned, panel_rows> bits;
    for (int64_t row = 0; row < panel_rows; ++row)
      bits[row] = static_cast<int>(range.nearest(block[column][row] / steps[row])) + offset;
    uint8_t* first = codes + byte_of(0, column, lines);
    for (int64_t row = 0; row < panel_rows; ++row) first[row * lane_codes] |= bits[row] << shift;
  }
}

}  // namespace

QuantizedMatrix quantize(const Tensor& matrix, Quantization format) {
  if (matrix.rank() != 2 || compute_dtype(matrix.dtype()) != f32)
    fail("quantize: got {}; pass a matrix of f16, bf16 or f32", matrix.spec());
  const NoGrad no_grad;
  const Tensor source = matrix.to(cpu());
  const void* data = source.data();
  const MatrixSize size{matrix.size(0), matrix.size(1)};
  const DType dtype = format == q8 ? i8 : u8;
  const Tensor codes = detail::allocate_tensor(
      Spec(dtype, {size.panels(), size.blocks(), lines_of(dtype), panel_rows, lane_codes}, cpu()));
  const Tensor scales =
      detail::allocate_tensor(Spec(bf16, {size.panels(), size.blocks(), panel_rows}, cpu()));
  auto* first_code = static_cast<uint8_t*>(const_cast<void*>(codes.data()));
  auto* first_scale = static_cast<BFloat16*>(const_cast<void*>(scales.data()));
  const auto read = matrix.dtype() == f32    ? read_block<float>
                    : matrix.dtype() == bf16 ? read_block<BFloat16>
                                             : read_block<Half>;
  const auto write = [&](int64_t index) {
    write_block(read(source.spec(), data, index / size.blocks() * panel_rows,
                     index % size.blocks() * block_columns),
                format, first_code + (index * lines_of(dtype) * line_bytes),
                first_scale + (index * panel_rows));
  };
  cpu_backend::parallel_each(useful_parts(num_threads(), matrix.numel()),
                             size.panels() * size.blocks(), write);
  return {codes.to(matrix.device()), scales.to(matrix.device()), size.rows, size.columns};
}

}  // namespace tandem
