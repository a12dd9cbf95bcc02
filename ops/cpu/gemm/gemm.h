// The GEMM core that matmul and all three convolution ops share. C = A B is cut into blocks that
// fit in L2. B is packed in panels one register tile wide; A is read in place, or packed per block.
#pragma once

#include <cstring>

#include "tandem/ops/cpu/gemm/epilogue.h"
#include "tandem/ops/cpu/gemm/lookahead.h"

namespace tandem::cpu_backend {

inline constexpr int64_t tile_rows = 6;
inline constexpr int64_t max_block_rows = 128;
inline constexpr int64_t max_block_columns = 512;
inline constexpr int64_t max_block_depth = 384;

/// The columns in a panel of B. It follows from the CPU's vector registers.
int64_t panel_width();
const char* instruction_set();

/// Piece `index` of [0, total) cut into `pieces` nearly even ones, at multiples of `unit`.
constexpr Range piece_of(int64_t total, int64_t pieces, int64_t index, int64_t unit = 1) {
  const int64_t units = ceil_div(total, unit);
  const int64_t begin = units * index / pieces * unit;
  return {begin, std::min(total, units * (index + 1) / pieces * unit) - begin};
}

template <class T>
struct MatrixView {
  const T* data;
  int64_t row_stride;
  int64_t column_stride;
};

template <class T>
struct Block {
  struct {
    int64_t rows, columns, depth;
  } size;
  MatrixView<T> a;
  struct {
    const T* first;  ///< The first panel, at the block's first depth.
    int64_t panel_stride;
    const T* next = nullptr;  ///< The panel to fetch ahead. By default, the first's next depth.
  } b;
  struct {
    T* data;
    const int64_t* row_offsets;  ///< Where each row starts.
  } c;
  Finish<T> finish;
  Lookahead* ahead = nullptr;
  /// If A is the operand in main memory: what to fetch all through the block, in place of B.
  std::span<const std::byte> next_a = {};
};

/// f32 runs on our register tiles; the other types on Eigen.
void multiply(const Block<float>& block);
template <class T>
void multiply(const Block<T>& block);

/// Some columns of one contiguous row times an unpacked B, which has a stride of 1. If B has
/// 16 bits, its columns are contiguous.
struct RowProduct {
  const float* a;
  MatrixView<void> b;
  DType b_dtype;
  int64_t depth;
  Range columns;
  float* c;
  int64_t row_offset;
  Finish<float> finish;
};
void multiply(const RowProduct& product);

/// Whether a matmul has a large [out,in] weight that needs no rounding. `prepare_in_place` takes
/// that as it is, in any of f16, bf16 and f32, with the other operands in f32.
bool reads_weight_in_place(const KernelRequest& request);
KernelPtr prepare_in_place(const KernelRequest& request);

/// Finishes and stores rows of sums, as these columns of the output's rows at these offsets.
void finish_rows(MatrixView<float> sums, std::span<const int64_t> row_offsets, Range columns,
                 const Finish<float>& finish, float* output);

/// `copy_matrix` for contiguous columns, and at least four of them and of rows.
void copy_transposed(const float* source, int64_t source_pitch, int64_t rows, int64_t columns,
                     float* target, int64_t pitch);

/// `pack_panel` for several full panels of a row-major matrix, which it reads in order.
void pack_whole_panels(const float* source, int64_t pitch, int64_t rows, int64_t count,
                       float* panels, int64_t panel_stride);

/// Writes a matrix row by row, `pitch` apart.
template <class T>
void copy_matrix(MatrixView<T> source, int64_t rows, int64_t columns, T* target, int64_t pitch) {
  if constexpr (std::is_same_v<T, float>) {
    if (source.row_stride == 1 && std::min(rows, columns) >= 4) {
      copy_transposed(source.data, source.column_stride, rows, columns, target, pitch);
      return;
    }
  }
  const int64_t whole = source.column_stride == 1 ? columns / 16 * 16 : 0;
  for (int64_t i = 0; i < rows; ++i, source.data += source.row_stride, target += pitch) {
    for (int64_t j = 0; j < whole; j += 16)
      std::memcpy(target + j, source.data + j, 16 * sizeof(T));
    for (int64_t j = whole; j < columns; ++j) target[j] = source.data[j * source.column_stride];
  }
}

/// Writes `depth` rows of up to `width` columns of `b` as rows of one panel, padded with zeros.
template <class T>
void pack_panel(MatrixView<T> b, int64_t depth, int64_t columns, int64_t width, T* panel) {
  if (columns < width) std::fill_n(panel, depth * width, T{0});
  copy_matrix(b, depth, std::min(columns, width), panel, width);
}

/// A row pitch for packed operands. An odd number of cache lines keeps rows in different sets.
constexpr int64_t packed_pitch(int64_t columns) { return (ceil_div(columns, 16) | 1) * 16; }

/// How a batch of equal products is cut into tasks, and the loop that runs one task.
class Tiling {
 public:
  struct Task {
    int64_t product;
    Range rows, columns;
    int64_t row_block = 0;
  };

  Tiling(int64_t products, int64_t rows, int64_t columns, int64_t depth, int threads);

  int parts() const { return parts_; }
  int64_t row_blocks() const { return row_blocks_; }

  bool stores_partial_sums() const { return depth_blocks_ > 1; }

  int64_t panel_stride() const { return depth_ * width_; }
  int64_t panels() const { return ceil_div(columns_, width_); }
  /// Of one matrix of B.
  int64_t packed_elements() const { return panels() * panel_stride(); }
  /// Elements that one thread needs to pack a block of A, as it is or transposed.
  int64_t scratch_elements() const;

  /// Calls `body(task, part)` for every task, in parallel.
  template <class Body>
  void for_each_task(const Body& body) const {
    share_tasks(parts_, products_ * row_blocks_ * column_blocks_,
                [&](int64_t index, int part) { body(task(index), part); });
  }

  /// Computes the task's block of C. `load_a(depths)` gives A's block, and `b` is the packed B.
  template <class T, class LoadA>
  void run(const Task& task, const LoadA& load_a, const T* b, T* c, const int64_t* row_offsets,
           Finish<T> finish, Lookahead* ahead = nullptr) const {
    b += task.columns.begin / width_ * panel_stride();
    c += task.columns.begin;
    finish = finish.from_column(task.columns.begin);
    for (int64_t step = 0; step < depth_blocks_; ++step) {
      const Range depths = piece_of(depth_, depth_blocks_, step, 16);
      multiply(Block<T>{.size = {task.rows.size, task.columns.size, depths.size},
                        .a = load_a(depths),
                        .b = {b + (depths.begin * width_), panel_stride()},
                        .c = {c, row_offsets},
                        .finish = finish.for_piece(step, depth_blocks_, c),
                        .ahead = ahead});
    }
  }

 private:
  Task task(int64_t index) const;

  int64_t products_, rows_, columns_, depth_, width_;
  int parts_;
  bool shares_out_columns_;
  int64_t row_blocks_, column_blocks_, depth_blocks_;
};

/// How many threads are worth starting for this many multiply-adds.
inline int parts_for_product(int threads, double multiply_adds) {
  return useful_parts(threads, static_cast<int64_t>(std::min(multiply_adds / 8, 1e15)));
}

}  // namespace tandem::cpu_backend
