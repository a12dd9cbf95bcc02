// How a quantised matrix lies in memory.
//
// Rows are taken 16 at a time, as a panel, and columns 32 at a time, as a block; both are padded
// with zeros. The codes are [panels,blocks,lines,16,4], so a 32-bit lane holds four neighbouring
// codes of one row, as the CPUs' integer dot products want them, and no packed copy is needed. A q8
// block has 8 lines. A q4 block has 4, of the codes plus 8: columns 0 to 15 in the low halves of
// the bytes, and 16 to 31 in the high. The scales are [panels,blocks,16].
#pragma once

#include "tandem/runtime/attrs.h"
#include "tandem/runtime/dtype.h"

namespace tandem::blocks {

inline constexpr int64_t panel_rows = 16;
inline constexpr int64_t block_columns = 32;
inline constexpr int64_t lane_codes = 4;
inline constexpr int64_t line_bytes = panel_rows * lane_codes;
inline constexpr int q4_offset = 8;

/// The attributes of the ops that read one.
struct MatrixSize {
  int64_t rows, columns;

  int64_t panels() const { return (rows + panel_rows - 1) / panel_rows; }
  int64_t blocks() const { return (columns + block_columns - 1) / block_columns; }
};

constexpr int64_t lines_of(DType codes) { return codes == i8 ? 8 : 4; }

/// Of a code's byte, from the first of its block.
constexpr int64_t byte_of(int64_t row, int64_t column, int64_t lines) {
  return (column / lane_codes % lines * line_bytes) + (row * lane_codes) + (column % lane_codes);
}

}  // namespace tandem::blocks
