#include "tandem/ops/random.h"

#include "tandem/ops/cuda/kernels.h"

namespace tandem::cuda_backend {
namespace {

KernelPtr prepare_random(const KernelRequest& request) {
  const DType dtype = request.outputs[0].dtype();
  const bool is_normal = &request.op == &ops::random_normal;
  const int bits = significand_bits(is_normal ? compute_dtype(dtype) : dtype);
  const Function draw(
      Gpu::of(request), "random.cuh", "RandomParams",
      fmt::format("random_values<{}, {}, {}>(p);", type_name(dtype), bits, is_normal));
  return make_kernel([draw, count = request.outputs[0].numel(),
                      per_block = dtype == f64 ? 2 : 4](const Buffers& buffers) {
    const RandomParams params{buffers.inputs[0], buffers.outputs[0], count};
    draw.launch(&params, ceil_div(count, per_block));
  });
}

}  // namespace

void add_draws(KernelTable& table) {
  add(table, prepare_random, {&ops::random_uniform, &ops::random_normal});
}

}  // namespace tandem::cuda_backend
