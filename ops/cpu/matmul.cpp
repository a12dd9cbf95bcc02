#include <array>

#include "tandem/ops/cpu/gemm.h"
#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/internal/loops.h"
#include "tandem/runtime/internal/hash.h"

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

template <class T>
Packing pack_rhs(const Spec& b, const Tiling& tiling, int threads) {
  const Loops batch(b.shape(), all_axes(b.rank() - 2), {b.strides()});
  const MatrixLayout matrix(b);
  const int64_t panels = batch.count() * tiling.panels();
  const int parts = useful_parts(threads, b.numel(), panels);
  const auto body = [=, width = panel_width()](const Buffers& buffers) {
    parallel_for(parts, panels, [&](int64_t begin, int64_t end, int) {
      for (int64_t panel = begin; panel < end; ++panel) {
        const int64_t column = panel % tiling.panels() * width;
        const T* source = buffers.in<T>(0) + batch.offset(0, panel / tiling.panels()) +
                          (column * matrix.column_stride);
        pack_panel<T>({source, matrix.row_stride, matrix.column_stride}, matrix.rows,
                      matrix.columns - column, width,
                      buffers.out<T>() + (panel * tiling.panel_stride()));
      }
    });
  };
  return {1, panels * tiling.panel_stride() * int64_t{sizeof(T)}, detail::hash_mix(b.hash(), 'm'),
          make_kernel(body)};
}

// For each product of the batch, the offset of A and the number of B's packed matrix.
Loops batch_loops(const KernelRequest& request) {
  const Spec& output = request.outputs[0];
  Shape rhs_matrices = request.inputs[1].shape();
  rhs_matrices[rhs_matrices.size() - 1] = rhs_matrices[rhs_matrices.size() - 2] = 1;
  return {output.shape(),
          all_axes(output.rank() - 2),
          {broadcast_strides(request.inputs[0], output.rank()),
           broadcast_strides(Spec(u8, rhs_matrices), output.rank())}};
}

// With short columns, adding up each one's lanes costs more than reading a packed weight. A batch
// of matrices is seldom a weight, and would be packed on every call.
bool suits_row_products(const KernelRequest& request) {
  constexpr int64_t long_column = 64;
  const MatrixLayout a(request.inputs[0]);
  const MatrixLayout b(request.inputs[1]);
  return a.rows == 1 && a.column_stride == 1 &&
         (b.column_stride == 1 ||
          (b.row_stride == 1 && (b.rows >= long_column || request.inputs[1].rank() > 2)));
}

KernelPtr row_products(const KernelRequest& request) {
  const Spec& output = request.outputs[0];
  const Loops batch(output.shape(), all_axes(output.rank() - 2),
                    {broadcast_strides(request.inputs[0], output.rank()),
                     broadcast_strides(request.inputs[1], output.rank())});
  const MatrixLayout b(request.inputs[1]);
  // An element costs only a load, so it takes many to pay for waking a thread.
  const int parts = useful_parts(request.threads, output.numel() * b.rows / 8);
  const int64_t pieces = batch.count() % parts == 0 ? 1 : parts;
  KernelPtr kernel = make_kernel([=, flags = request.attrs[0]](const Buffers& buffers) {
    parallel_for(parts, batch.count() * pieces, [&](int64_t begin, int64_t end, int) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t product = task / pieces;
        multiply(RowProduct{
            buffers.in<float>(0) + batch.offset(0, product),
            {buffers.in<float>(1) + batch.offset(1, product), b.row_stride, b.column_stride},
            b.rows,
            piece_of(b.columns, pieces, task % pieces, 16),
            buffers.out<float>(),
            product * b.columns,
            Finish<float>::of(flags, buffers)});
      }
    });
  });
  allow_overwriting(*kernel, request, Epilogue::residual | Epilogue::skip);
  return kernel;
}

template <class T>
KernelPtr matmul(const KernelRequest& request) {
  const Loops batch = batch_loops(request);
  const MatrixLayout a(request.inputs[0]);
  const int64_t columns = request.outputs[0].shape().back();
  const Tiling tiling(batch.count(), a.rows, columns, a.columns, request.threads);
  // Stepping far through a transposed A would keep hitting the same few cache sets.
  const bool stages_a = a.row_stride == 1 && a.column_stride > max_block_rows;
  const int64_t staging = stages_a ? tiling.staging_elements() : 0;

  const auto body = [=, flags = request.attrs[0]](const Buffers& buffers) {
    tiling.for_each_task([&](const Tiling::Task& task, int part) {
      const T* rows =
          buffers.in<T>(0) + batch.offset(0, task.product) + (task.rows.begin * a.row_stride);
      const auto load_a = [&](Range depths) -> MatrixView<T> {
        const T* block = rows + (depths.begin * a.column_stride);
        if (!stages_a) return {block, a.row_stride, a.column_stride};
        T* staged = reinterpret_cast<T*>(buffers.workspace) + (part * staging);
        const int64_t pitch = staging_pitch(task.rows.size);
        copy_matrix<T>({block, a.column_stride, 1}, depths.size, task.rows.size, staged, pitch);
        return {staged, 1, pitch};
      };
      std::array<int64_t, max_block_rows> row_offsets;
      for (int64_t row = 0; row < task.rows.size; ++row) {
        row_offsets[row] = ((task.product * a.rows) + task.rows.begin + row) * columns;
      }
      const T* b = buffers.in<T>(1) +
                   (batch.offset(1, task.product) * tiling.panels() * tiling.panel_stride());
      tiling.run(task, load_a, b, buffers.out<T>(), row_offsets.data(),
                 Finish<T>::of(flags, buffers));
    });
  };
  KernelPtr kernel = make_kernel(body, tiling.parts() * staging * int64_t{sizeof(T)});
  kernel->packing = pack_rhs<T>(request.inputs[1], tiling, request.threads);
  allow_overwriting(*kernel, request, Epilogue::residual);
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
