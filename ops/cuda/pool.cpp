#include "tandem/ops/pool.h"

#include "tandem/ops/cuda/kernels.h"

namespace tandem::cuda_backend {
namespace {

KernelPtr prepare_pool(const KernelRequest& request) {
  const Op* op = &request.op;
  const Spec& output = request.outputs[0];
  const bool is_gradient = op == &ops::max_pool2d_gradient || op == &ops::avg_pool2d_gradient;
  const Shape& pooled = (is_gradient ? request.inputs[0] : output).shape();
  const auto [window, count_include_pad, image] = request.attrs.as<PoolAttrs>();
  PoolParams fixed{.count = output.numel(),
                   .channels = output.shape()[1],
                   .is_channels_last = output.is_row_major() ? 0 : 1,
                   .image_size = {image.height, image.width},
                   .pooled_size = {pooled[2], pooled[3]},
                   .window = {window.size.height, window.size.width},
                   .stride = {window.stride.height, window.stride.width},
                   .padding = {window.padding.top, window.padding.left},
                   .count_include_pad = count_include_pad};
  std::ranges::copy(request.inputs.front().strides(), fixed.values_strides);
  std::ranges::copy(request.inputs.back().strides(), fixed.image_strides);

  const char* type = type_name(output.dtype());
  const std::string body =
      is_gradient ? fmt::format("pool_gradient<{}, {}>(p);", type, op == &ops::max_pool2d_gradient)
                  : fmt::format("{}<{}>(p);",
                                op == &ops::avg_pool2d ? "avg_pool" : "max_pool_select", type);
  return make_kernel([fixed, pool = Function(Gpu::of(request), "pool.cuh", "PoolParams", body),
                      last = request.inputs.size() - 1](const Buffers& buffers) {
    PoolParams params = fixed;
    params.values = buffers.inputs[0];
    params.image = buffers.inputs[last];
    params.output = buffers.outputs[0];
    pool.launch(&params, params.count);
  });
}

}  // namespace

void add_pools(KernelTable& table) {
  add(table, prepare_pool,
      {&ops::max_pool2d, &ops::max_pool2d_gradient, &ops::max_pool2d_select, &ops::avg_pool2d,
       &ops::avg_pool2d_gradient});
}

}  // namespace tandem::cuda_backend
