#include "tandem/ops/cpu/gemm/gemm.h"

namespace tandem::cpu_backend {
namespace {

// Whether each thread should take its own rows, though it must then read all of a larger B. Rows
// that pass between cores slow a shallow product, and enough of them hide the reading of B.
bool keeps_rows(int64_t rows, int64_t depth, int parts) {
  const bool is_shallow = depth <= 256 && panel_width() == 16;
  return rows >= int64_t{parts} * (is_shallow ? 48 : 96);
}

}  // namespace

Tiling::Tiling(int64_t products, int64_t rows, int64_t columns, int64_t depth, int threads)
    : products_(products),
      rows_(rows),
      columns_(columns),
      depth_(depth),
      width_(panel_width()),
      // Few rows still stream all of B, so they count as a whole tile.
      parts_(parts_for_product(threads,
                               static_cast<double>(products * std::max(rows, tile_rows) * columns) *
                                   static_cast<double>(depth))),
      shares_out_columns_(columns > rows && !keeps_rows(rows, depth, parts_)),
      row_blocks_(ceil_div(rows, max_block_rows)),
      column_blocks_(ceil_div(columns, max_block_columns)),
      depth_blocks_(std::max<int64_t>(ceil_div(depth, max_block_depth), 1)) {
  // Threads divide one operand and each read all of the other. The larger is cut into more tasks.
  if (parts_ == 1) return;
  constexpr int64_t least_rows = 8 * tile_rows;
  constexpr int64_t least_columns = 128;
  const bool cuts_columns = columns > rows;
  if (cuts_columns && !shares_out_columns_ && products % parts_ != 0)
    row_blocks_ = round_up(row_blocks_, parts_);
  int64_t& blocks = cuts_columns ? column_blocks_ : row_blocks_;
  const int64_t others = products * (cuts_columns ? row_blocks_ : column_blocks_);
  const int64_t most = cuts_columns ? columns / least_columns : rows / least_rows;
  // In a short product, a thread gains more by keeping the rows that it has from the kernel before
  // than by taking another's.
  constexpr double least_multiplies = 4 << 20;
  const double worth = static_cast<double>(products * rows * columns) * static_cast<double>(depth) /
                       least_multiplies;
  const auto tasks = static_cast<int64_t>(
      std::clamp<double>(worth, parts_, static_cast<double>(tasks_per_part * parts_)));
  blocks = std::max(blocks, std::min(ceil_div(tasks, std::max<int64_t>(others, 1)), most));
  if (products % parts_ != 0 && cuts_columns == shares_out_columns_)
    blocks = std::min(round_up(blocks, parts_),
                      shares_out_columns_ ? panels() : ceil_div(rows, tile_rows));
}

int64_t Tiling::scratch_elements() const {
  const int64_t rows = std::min(rows_, max_block_rows);
  const int64_t depth = std::min(depth_, max_block_depth);
  return std::max(rows * packed_pitch(depth), depth * packed_pitch(rows));
}

Tiling::Task Tiling::task(int64_t index) const {
  const int64_t blocks = row_blocks_ * column_blocks_;
  if (blocks == 1)
    return {index, {0, rows_}, {0, columns_}};  // A tiny product feels the divisions.
  const int64_t block = index % blocks;
  const int64_t row_block = shares_out_columns_ ? block % row_blocks_ : block / column_blocks_;
  const int64_t column_block = shares_out_columns_ ? block / row_blocks_ : block % column_blocks_;
  // The tile for an A with zeros is the widest, and leaves what does not fill it to the other.
  const int64_t wide = width_ == 16 ? 64 : 128;
  const bool is_even = !shares_out_columns_ || columns_ % (wide * parts_) == 0;
  const int64_t unit = is_even && columns_ >= wide * column_blocks_ ? wide : width_;
  const bool has_room = rows_ <= row_blocks_ * (max_block_rows / tile_rows * tile_rows);
  return {index / blocks, piece_of(rows_, row_blocks_, row_block, has_room ? tile_rows : 1),
          piece_of(columns_, column_blocks_, column_block, unit), row_block};
}

}  // namespace tandem::cpu_backend
