#include "tandem/ops/quantized.h"

#include "tandem/ops/cuda/kernels.h"
#include "tandem/ops/internal/blocks.h"

namespace tandem::cuda_backend {
namespace {

Function function_for(const KernelRequest& request, std::string_view name) {
  return {Gpu::of(request), "quantized.cuh", "QuantizedParams",
          fmt::format("{}<{}>(p);", name, blocks::lines_of(request.inputs[1].dtype()))};
}

QuantizedParams params_of(const Buffers& buffers, blocks::MatrixSize size, int64_t count) {
  return {buffers.inputs[0],
          buffers.inputs[1],
          buffers.inputs[2],
          buffers.out<float>(),
          nullptr,
          nullptr,
          count,
          size.rows,
          size.columns,
          size.blocks()};
}

KernelPtr prepare_quantized_rows(const KernelRequest& request) {
  return make_kernel([read = function_for(request, "read_rows"),
                      size = request.attrs.as<blocks::MatrixSize>(),
                      count = request.inputs[0].numel()](const Buffers& buffers) {
    const QuantizedParams params = params_of(buffers, size, count);
    read.launch(&params, count * size.columns);
  });
}

KernelPtr prepare_quantized_matmul(const KernelRequest& request) {
  const Function round(Gpu::of(request), "quantized.cuh", "QuantizedParams", "round_blocks(p);");
  const Function multiply = function_for(request, "multiply_blocks");
  const auto size = request.attrs.as<blocks::MatrixSize>();
  const int64_t count = request.inputs[0].shape()[0];
  const int64_t code_bytes = count * size.blocks() * blocks::block_columns;
  const auto body = [=](const Buffers& buffers) {
    QuantizedParams params = params_of(buffers, size, count);
    params.input_codes = reinterpret_cast<signed char*>(buffers.workspace);
    params.input_scales = reinterpret_cast<float*>(buffers.workspace + code_bytes);
    if (code_bytes > 0) round.launch(&params, count * size.blocks());
    multiply.launch(&params, count * size.rows);
  };
  return make_kernel(body, code_bytes + (count * size.blocks() * int64_t{sizeof(float)}));
}

}  // namespace

void add_quantized(KernelTable& table) {
  add(table, prepare_quantized_matmul, {&ops::quantized_matmul});
  add(table, prepare_quantized_rows, {&ops::quantized_rows});
}

}  // namespace tandem::cuda_backend
