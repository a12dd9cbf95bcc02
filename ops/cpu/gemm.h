// The GEMM core that matmul and all three convolution ops share. C = A B is cut into blocks that
// fit in L2. B is packed in panels one register tile wide; A is read in place, or staged per block.
#pragma once

#include <cstdint>
#include <cstring>

#include "tandem/runtime/op.h"
#include "tandem/runtime/parallel.h"

namespace tandem::cpu_backend {

inline constexpr int64_t tile_rows = 6;
inline constexpr int64_t max_block_rows = 20 * tile_rows;
inline constexpr int64_t max_block_columns = 512;
inline constexpr int64_t max_block_depth = 256;

/// The columns in a panel of B. It follows from the CPU's vector registers.
int64_t panel_width();
const char* instruction_set();

struct Range {
  int64_t begin;
  int64_t size;
};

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

/// What is done to C before it is stored: add the bias, add the addend, then ReLU.
template <class T>
struct Finish {
  const T* bias = nullptr;
  const T* addend = nullptr;  ///< Laid out like C, and may be C.
  bool relu = false;

  /// The epilogue that a contraction's flags and operands describe.
  static Finish of(int64_t flags, const Buffers& buffers) {
    const bool has_bias = (flags & Epilogue::bias) != 0;
    return {has_bias ? buffers.in<T>(2) : nullptr,
            (flags & Epilogue::residual) != 0 ? buffers.in<T>(has_bias ? 3 : 2) : nullptr,
            (flags & Epilogue::relu) != 0};
  }

  Finish from_column(int64_t column) const {
    return {bias == nullptr ? nullptr : bias + column,
            addend == nullptr ? nullptr : addend + column, relu};
  }
};

/// Lets a contraction's output take the place of its residual.
inline void allow_overwriting_residual(Kernel& kernel, const KernelRequest& request) {
  if ((request.attrs[0] & Epilogue::residual) == 0) return;
  kernel.may_overwrite = {{.output = 0, .input = static_cast<int>(request.inputs.size()) - 1}};
}

template <class T>
struct Block {
  int64_t rows, columns, depth;
  MatrixView<T> a;
  const T* b;  ///< The first panel, at the block's first depth.
  int64_t panel_stride;
  T* c;
  const int64_t* row_offsets;  ///< Where each row of C starts.
  Finish<T> finish;
};

/// f32 runs on our register tiles; the other types on Eigen.
void multiply(const Block<float>& block);
void multiply(const Block<double>& block);
void multiply(const Block<int32_t>& block);
void multiply(const Block<int64_t>& block);

/// Writes `depth` rows of up to `width` columns of `b` as rows of one panel, padded with zeros.
template <class T>
void pack_panel(MatrixView<T> b, int64_t depth, int64_t columns, int64_t width, T* panel) {
  columns = std::min(columns, width);
  if (columns < width) std::fill_n(panel, depth * width, T{0});
  if (b.column_stride == 1 && columns % 16 == 0) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t j = 0; j < columns; j += 16) {
        std::memcpy(panel + (k * width) + j, b.data + (k * b.row_stride) + j, 16 * sizeof(T));
      }
    }
    return;
  }
  for (int64_t first = 0; first < depth; first += 64) {  // Keeps the written lines in L1.
    for (int64_t j = 0; j < columns; ++j) {
      const T* column = b.data + (j * b.column_stride);
      for (int64_t k = first; k < std::min(depth, first + 64); ++k)
        panel[(k * width) + j] = column[k * b.row_stride];
    }
  }
}

/// A row pitch for staged operands. An odd number of cache lines keeps rows in different sets.
constexpr int64_t staging_pitch(int64_t columns) { return (ceil_div(columns, 16) | 1) * 16; }

/// How a batch of equal products is cut into tasks, and the loop that runs one task.
class Tiling {
 public:
  struct Task {
    int64_t product;
    Range rows, columns;
  };

  Tiling(int64_t products, int64_t rows, int64_t columns, int64_t depth, int threads);

  int parts() const { return parts_; }
  int64_t depth() const { return depth_; }
  int64_t panel_stride() const { return depth_ * width_; }
  int64_t panels() const { return ceil_div(columns_, width_); }
  /// Elements that one thread needs to stage a block of A, as it is or transposed.
  int64_t staging_elements() const;

  /// Calls `body(task, part)` for every task, in parallel.
  template <class Body>
  void for_each_task(const Body& body) const {
    parallel_for(parts_, products_ * row_blocks_ * column_blocks_,
                 [&](int64_t begin, int64_t end, int part) {
                   for (int64_t index = begin; index < end; ++index) body(task(index), part);
                 });
  }

  /// Computes the task's block of C. `load_a(depths)` gives A's block, and `b` is the packed B.
  template <class T, class LoadA>
  void run(const Task& task, const LoadA& load_a, const T* b, T* c, const int64_t* row_offsets,
           Finish<T> finish) const {
    b += task.columns.begin / width_ * panel_stride();
    c += task.columns.begin;
    finish = finish.from_column(task.columns.begin);
    for (int64_t step = 0; step < depth_blocks_; ++step) {
      const Range depths = piece_of(depth_, depth_blocks_, step, 16);
      const Finish<T> partial{step == 0 ? finish.bias : nullptr, step == 0 ? finish.addend : c,
                              finish.relu && step + 1 == depth_blocks_};
      multiply(Block<T>{task.rows.size, task.columns.size, depths.size, load_a(depths),
                        b + (depths.begin * width_), panel_stride(), c, row_offsets, partial});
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
