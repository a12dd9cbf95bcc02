#include "tandem/ops/cpu/gemm/gemm.h"

namespace tandem::cpu_backend {
namespace {

// The last two axes of an operand.
struct MatrixLayout {
  explicit MatrixLayout(const Spec& spec)
      : rows(spec.shape()[spec.rank() - 2]),
        columns(spec.shape().back()),
        row_stride(spec.strides()[spec.rank() - 2]),
        column_stride(spec.strides().back()) {}

  int64_t rows, columns, row_stride, column_stride;
};

// Writes some rows of some matrices of B as the tiling's panels. `batch` steps through B.
template <class T>
void pack_matrices(const T* data, const MatrixLayout& b, const Loops& batch, Range matrices,
                   Range depths, const Tiling& tiling, int parts, T* packed) {
  const int64_t width = panel_width();
  parallel_each(parts, matrices.size * tiling.panels(), [&](int64_t panel) {
    const int64_t column = panel % tiling.panels() * width;
    const T* source = data + batch.offset(0, matrices.begin + (panel / tiling.panels())) +
                      (depths.begin * b.row_stride) + (column * b.column_stride);
    pack_panel<T>({source, b.row_stride, b.column_stride}, depths.size, b.columns - column, width,
                  packed + (panel * tiling.panel_stride()));
  });
}

template <class T>
Packing pack_rhs(const Spec& b, const Tiling& tiling, int threads) {
  const Loops batch(b.shape(), all_axes(b.rank() - 2), {b.strides()});
  const MatrixLayout matrix(b);
  const int parts = useful_parts(threads, b.numel(), batch.count() * tiling.panels());
  const auto body = [=](const Buffers& buffers) {
    pack_matrices(buffers.in<T>(0), matrix, batch, {0, batch.count()}, {0, matrix.rows}, tiling,
                  parts, buffers.out<T>());
  };
  return {1, batch.count() * tiling.packed_elements() * int64_t{sizeof(T)}, Key('m', b),
          make_kernel(body)};
}

// A, with the output's batch axes. Those that share one B join its rows, while these stay evenly
// spaced: [50,1,768] is one product of 50 rows.
Spec left_operand(const KernelRequest& request) {
  const int rank = request.outputs[0].rank();
  const int rows = rank - 2;
  Shape shape = request.outputs[0].shape();
  shape[rank - 1] = request.inputs[0].shape().back();
  Strides strides = broadcast_strides(request.inputs[0], rank);
  const Strides of_b = broadcast_strides(request.inputs[1], rank);
  for (int axis = rows - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    if (shape[rows] == 1) strides[rows] = strides[axis];
    if (of_b[axis] != 0 || strides[axis] != strides[rows] * shape[rows]) break;
    shape[rows] *= std::exchange(shape[axis], 1);
  }
  return {request.inputs[0].dtype(), shape, strides};
}

// For each product of the batch, the offsets of its matrices in these operands.
Loops batch_loops(const KernelRequest& request, std::initializer_list<Spec> operands) {
  const Spec a = left_operand(request);
  std::vector<Strides> strides;
  for (const Spec& operand : operands) strides.push_back(broadcast_strides(operand, a.rank()));
  return {a.shape(), all_axes(a.rank() - 2), strides};
}

// Its offsets are the numbers of B's matrices.
Spec matrix_numbers(const Spec& b) {
  Shape shape = b.shape();
  shape[b.rank() - 1] = shape[b.rank() - 2] = 1;
  return {u8, shape};
}

// With short columns, adding up each one's lanes costs more than reading a packed weight. A batch
// of matrices is seldom a weight, and would be packed on every call.
bool suits_row_products(const KernelRequest& request) {
  constexpr int64_t long_column = 64;
  const MatrixLayout a(left_operand(request));
  const MatrixLayout b(request.inputs[1]);
  return a.rows == 1 && a.column_stride == 1 &&
         (b.column_stride == 1 ||
          (b.row_stride == 1 && (b.rows >= long_column || request.inputs[1].rank() > 2)));
}

KernelPtr row_products(const KernelRequest& request) {
  const Spec& output = request.outputs[0];
  const Loops batch = batch_loops(request, {request.inputs[0], request.inputs[1]});
  const MatrixLayout b(request.inputs[1]);
  // An element costs only a load, so it takes many to pay for waking a thread.
  const int parts = useful_parts(request.threads, output.numel() * b.rows / 8);
  const int64_t pieces = batch.count() % parts == 0 ? 1 : parts;
  const Epilogue epilogue(request);
  KernelPtr kernel = make_kernel([=](const Buffers& buffers) {
    parallel_each(parts, batch.count() * pieces, [&](int64_t task) {
      const int64_t product = task / pieces;
      const Range columns = piece_of(b.columns, pieces, task % pieces, 16);
      multiply(RowProduct{
          buffers.in<float>(0) + batch.offset(0, product),
          {buffers.in<float>(1) + batch.offset(1, product), b.row_stride, b.column_stride},
          f32,
          b.rows,
          columns,
          buffers.out<float>(),
          product * b.columns,
          epilogue.in_registers<float>(buffers)});
      epilogue.finish(buffers, std::array{product * b.columns}, columns);
    });
  });
  kernel->may_overwrite = epilogue.overwrites(false);
  return kernel;
}

// The products of A with a packed B.
template <class T>
class Products {
 public:
  explicit Products(const KernelRequest& request)
      : batch(batch_loops(request, {request.inputs[0], matrix_numbers(request.inputs[1])})),
        a(left_operand(request)),
        columns(request.outputs[0].shape().back()),
        epilogue(request) {}

  /// For each thread. Stepping far through a transposed A would keep hitting the same few cache
  /// sets.
  int64_t scratch_elements(const Tiling& tiling) const {
    return a.row_stride == 1 && a.column_stride > max_block_rows ? tiling.scratch_elements() : 0;
  }

  /// The tiling's products and depths count from these first ones. `b_of(product)` gives their B.
  /// It adds piece `piece` of sums that have `pieces`.
  void run(const Buffers& buffers, const Tiling& tiling, int64_t first_product, int64_t first_depth,
           const auto& b_of, int64_t piece = 0, int64_t pieces = 1) const {
    const auto finish =
        epilogue.in_registers<T>(buffers).for_piece(piece, pieces, buffers.out<T>());
    const int64_t scratch = scratch_elements(tiling);
    tiling.for_each_task([&](const Tiling::Task& task, int part) {
      const int64_t product = first_product + task.product;
      const T* rows =
          buffers.in<T>(0) + batch.offset(0, product) + (task.rows.begin * a.row_stride);
      const auto load_a = [&](Range depths) -> MatrixView<T> {
        const T* block = rows + ((first_depth + depths.begin) * a.column_stride);
        if (scratch == 0) return {block, a.row_stride, a.column_stride};
        T* packed = reinterpret_cast<T*>(buffers.workspace) + (part * scratch);
        const int64_t pitch = packed_pitch(task.rows.size);
        copy_matrix<T>({block, a.column_stride, 1}, depths.size, task.rows.size, packed, pitch);
        return {packed, 1, pitch};
      };
      std::array<int64_t, max_block_rows> row_offsets;
      for (int64_t row = 0; row < task.rows.size; ++row) {
        row_offsets[row] = ((product * a.rows) + task.rows.begin + row) * columns;
      }
      tiling.run(task, load_a, b_of(product), buffers.out<T>(), row_offsets.data(), finish);
      if (piece + 1 == pieces)
        epilogue.finish(buffers, std::span(row_offsets).first(task.rows.size), task.columns);
    });
  }

  Loops batch;
  MatrixLayout a;
  int64_t columns;
  Epilogue epilogue;
};

// A B that is packed whole is kept, which pays for a weight. But a large B is data if its panels
// would be mostly padding, or if the sum runs over examples, as in a weight's gradient.
bool suits_slabs(const KernelRequest& request) {
  constexpr int64_t small_bytes = 8 << 20;
  constexpr int64_t most_features = 1 << 18;
  const MatrixLayout a(left_operand(request));
  const MatrixLayout b(request.inputs[1]);
  const int64_t padded = round_up(b.columns, panel_width());
  return request.inputs[1].bytes() / b.columns > small_bytes / padded &&
         (padded >= 2 * b.columns || b.rows >= most_features ||
          (a.column_stride > 1 && b.column_stride == 1 && b.rows > b.columns));
}

// Packs B into the workspace a slab at a time: some matrices of a batch, or some rows of one.
template <class T>
class SlabProducts final : public Kernel {
 public:
  explicit SlabProducts(const KernelRequest& request)
      : products_(request),
        b_(request.inputs[1]),
        b_batch_(batch_loops(request, {request.inputs[1]})),
        shares_b_(request.inputs[1].numel() == b_.rows * b_.columns),
        threads_(request.threads) {
    const int64_t row_bytes = round_up(b_.columns, panel_width()) * int64_t{sizeof(T)};
    const int64_t rows = std::max(slab_bytes / row_bytes, least_depth);
    depth_ = std::min(rows, b_.rows);
    group_ = shares_b_ ? b_batch_.count()
                       : std::clamp<int64_t>(slab_bytes / row_bytes / depth_, 1, b_batch_.count());
    const Tiling largest = tiling_of(group_, depth_);
    slab_offset_ = largest.parts() * products_.scratch_elements(largest) * int64_t{sizeof(T)};
    workspace_bytes = slab_offset_ + ((shares_b_ ? 1 : group_) * depth_ * row_bytes);
    may_overwrite = products_.epilogue.overwrites(true);
  }

  void run(const Buffers& buffers) const override {
    T* slab = reinterpret_cast<T*>(buffers.workspace + slab_offset_);
    const int64_t pieces = ceil_div(b_.rows, depth_);
    for (int64_t first = 0; first < b_batch_.count(); first += group_) {
      const int64_t count = std::min(group_, b_batch_.count() - first);
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const Range depths{piece * depth_, std::min(depth_, b_.rows - (piece * depth_))};
        const Tiling tiling = tiling_of(count, depths.size);
        pack(buffers.in<T>(1), {first, shares_b_ ? 1 : count}, depths, tiling, slab);
        const int64_t pitch = shares_b_ ? 0 : tiling.packed_elements();
        products_.run(
            buffers, tiling, first, depths.begin,
            [&](int64_t product) -> const T* { return slab + ((product - first) * pitch); }, piece,
            pieces);
      }
    }
  }

 private:
  static constexpr int64_t slab_bytes = 1 << 20;
  static constexpr int64_t least_depth = 1024;  // Each slab passes over all of C.

  Tiling tiling_of(int64_t products, int64_t depth) const {
    return {products, products_.a.rows, b_.columns, depth, threads_};
  }

  void pack(const T* b, Range matrices, Range depths, const Tiling& tiling, T* slab) const {
    const int64_t panels = matrices.size * tiling.panels();
    const int parts = useful_parts(threads_, panels * tiling.panel_stride(), panels);
    pack_matrices(b, b_, b_batch_, matrices, depths, tiling, std::min(tiling.parts(), parts), slab);
  }

  Products<T> products_;
  MatrixLayout b_;
  Loops b_batch_;
  bool shares_b_;
  int threads_;
  int64_t depth_, group_;  // The most rows of B, and the most products, in a slab.
  int64_t slab_offset_;
};

template <class T>
KernelPtr matmul(const KernelRequest& request) {
  if (suits_slabs(request)) return std::make_unique<SlabProducts<T>>(request);
  const Products<T> products(request);
  const Tiling tiling(products.batch.count(), products.a.rows, products.columns, products.a.columns,
                      request.threads);
  const auto body = [=](const Buffers& buffers) {
    const auto b_of = [&](int64_t product) {
      return buffers.in<T>(1) + (products.batch.offset(1, product) * tiling.packed_elements());
    };
    products.run(buffers, tiling, 0, 0, b_of);
  };
  KernelPtr kernel =
      make_kernel(body, tiling.parts() * products.scratch_elements(tiling) * int64_t{sizeof(T)});
  kernel->packing = pack_rhs<T>(request.inputs[1], tiling, request.threads);
  kernel->may_overwrite = products.epilogue.overwrites(tiling.stores_partial_sums());
  return kernel;
}

}  // namespace

KernelPtr prepare_matmul(const KernelRequest& request) {
  switch (request.outputs[0].dtype()) {
    case f32: return suits_row_products(request) ? row_products(request) : matmul<float>(request);
    case f64: return matmul<double>(request);
    case i32: return matmul<int32_t>(request);
    default: return matmul<int64_t>(request);
  }
}

}  // namespace tandem::cpu_backend
