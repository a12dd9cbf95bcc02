// Shares a quantised product out among the threads.
#include "tandem/ops/cpu/quantized/kernels.h"

namespace tandem::cpu_backend {

KernelPtr prepare_quantized_matmul(const KernelRequest& request) {
  constexpr int64_t cached_bytes = 256 << 10;
  const auto size = request.attrs.as<blocks::MatrixSize>();
  const int64_t rows = request.inputs[0].shape()[0];
  const QuantizedRoutines routines = quantized_routines(request.inputs[1].dtype());
  const int64_t row_bytes = size.blocks() * int64_t{sizeof(RoundedBlock)};
  // The rows of one band stay in L2 while panels pass by them.
  const int64_t bands = std::clamp<int64_t>(ceil_div(rows * row_bytes, cached_bytes), 1,
                                            std::max<int64_t>(rows / (4 * group_rows), 1));
  const int rounding_parts = useful_parts(request.threads, request.inputs[0].numel());
  const int parts = parts_for_product(
      request.threads, static_cast<double>(rows * size.rows) * static_cast<double>(size.columns));
  // One row is bound by memory, which gives most to long streams.
  const int64_t pieces = std::min(size.panels(), parts * (rows > 1 ? tasks_per_part : 1));

  const auto body = [=](const Buffers& buffers) {
    auto* rounded = reinterpret_cast<RoundedBlock*>(buffers.workspace);
    parallel_each(rounding_parts, ceil_div(rows, group_rows), [&](int64_t group) {
      const int64_t row = group * group_rows;
      routines.round_group(buffers.in<float>(0) + (row * size.columns),
                           std::min(group_rows, rows - row), size.columns,
                           rounded + (row * size.blocks()));
    });
    share_tasks(parts, bands * pieces, [&](int64_t task, int) {
      const Range band = piece_of(rows, bands, task / pieces, group_rows);
      routines.multiply({size, buffers.in<uint8_t>(1), buffers.in<BFloat16>(2),
                         rounded + (band.begin * size.blocks()), band.size,
                         buffers.out<float>() + (band.begin * size.rows)},
                        piece_of(size.panels(), pieces, task % pieces));
    });
  };
  return make_kernel(body, rows * row_bytes);
}

}  // namespace tandem::cpu_backend
