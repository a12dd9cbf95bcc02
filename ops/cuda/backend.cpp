// Opening a GPU, and the list of its kernels.
#include "tandem/ops/cuda/kernels.h"
#include "tandem/ops/internal/fused_reduction.h"

namespace tandem::cuda_backend {
namespace {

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

PrepareKernel Gpu::kernel_for(const Op& op) const {
  static const KernelTable& table =
      table_of({add_algebra, add_convolutions, add_copies, add_draws, add_pools, add_products,
                add_quantized, add_reductions, add_suppressions, add_attention});
  if (const auto found = table.find(&op); found != table.end()) return found->second;
  if (op.expression == nullptr && op.formula == nullptr && &op != &ops::fused) return nullptr;
  return [](const KernelRequest& request) {
    if (request.attrs.find<detail::FusedReduction>() != nullptr) return prepare_reduction(request);
    return prepare_program(Gpu::of(request), detail::Program::of(request), request.inputs);
  };
}

}  // namespace tandem::cuda_backend

tandem::Accelerator* tandem_open_cuda(int index) {
  using namespace tandem::cuda_backend;
  require_gpu(index);
  const CurrentGpu current(index);
  return new Gpu(index);
}
