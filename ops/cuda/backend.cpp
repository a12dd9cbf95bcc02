// Opening a GPU, and the list of its kernels.
#include "tandem/ops/conv.h"
#include "tandem/ops/cuda/kernels.h"
#include "tandem/ops/index.h"
#include "tandem/ops/internal/fused.h"
#include "tandem/ops/internal/kernels.h"
#include "tandem/ops/internal/statistics.h"
#include "tandem/ops/matmul.h"
#include "tandem/ops/norm.h"
#include "tandem/ops/pool.h"
#include "tandem/ops/random.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/sequence.h"
#include "tandem/ops/softmax.h"
#include "tandem/ops/suppression.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::cuda_backend {
namespace {

constexpr auto* install = install_on<DeviceKind::cuda>;

void install_kernels() {
  install_expressions();
  install(prepare_fused, {&ops::fused});
  install(prepare_sum, {&ops::sum, &ops::mean});
  install(prepare_squares, {&ops::variance, &ops::inverse_deviation, &ops::sum_squares});
  install(prepare_first, {&ops::max, &ops::min, &ops::argmax, &ops::argmin, &ops::top_indices});
  install(prepare_channel_sums, {&ops::channel_moments, &ops::channel_sums});
  install(prepare_softmax, {&ops::softmax, &ops::log_softmax});
  install(prepare_check, {&ops::check_indices, &ops::slice_offset});
  install(prepare_cumsum, {&ops::cumsum});
  install(prepare_suppression, {&ops::non_max_suppression});
  install(prepare_concat, {&ops::concat});
  install(prepare_slice_at, {&ops::slice_at});
  install(prepare_assign_slice, {&ops::assign_slice});
  install(prepare_sum_slices, {&ops::sum_slices});
  install(prepare_gather, {&ops::gather});
  install(prepare_scatter_add, {&ops::scatter_add});
  install(prepare_matmul, {&ops::matmul});
  install(prepare_conv, {&ops::conv2d, &ops::conv2d_input_gradient, &ops::conv2d_weight_gradient});
  install(prepare_pool, {&ops::max_pool2d, &ops::max_pool2d_gradient, &ops::max_pool2d_select,
                         &ops::avg_pool2d, &ops::avg_pool2d_gradient});
  install(prepare_random, {&ops::random_uniform, &ops::random_normal});
}

void require_gpu(int index) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  cudaGetLastError();
  if (status == cudaErrorInsufficientDriver) {
    fail(
        "cuda: there is no NVIDIA driver, or it is too old for CUDA {}; install a current one, or "
        "use the CPU",
        CUDART_VERSION / 1000);
  }
  if (status != cudaErrorNoDevice) check(status, "cudaGetDeviceCount");
  if (index >= count) {
    fail(
        "cuda: there is no GPU {}, because {} can be seen; check nvidia-smi and "
        "CUDA_VISIBLE_DEVICES",
        index, count);
  }
}

}  // namespace
}  // namespace tandem::cuda_backend

tandem::Backend* tandem_open_cuda(int index) {
  using namespace tandem::cuda_backend;
  require_gpu(index);
  static std::once_flag installed;
  std::call_once(installed, install_kernels);
  const CurrentGpu current(index);
  return new Gpu(index);
}
