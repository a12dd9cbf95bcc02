// Our own kernels, from the host's side.
#include "tandem/ops/cuda/kernels.h"
#include "tandem/ops/cuda/recording.h"

namespace tandem::cuda_backend {

static_assert(max_axes == max_rank);

const char* type_name(DType dtype) {
  constexpr std::array names{"bool", "unsigned char", "signed char", "int",   "Int",
                             "Half", "BFloat16",      "float",       "double"};
  return names[static_cast<size_t>(dtype)];
}

IndexSpace space_of(const Loops& loops) {
  IndexSpace space{loops.count(), loops.rank(), {}};
  for (int axis = 0; axis < max_axes; ++axis)
    space.sizes[axis] = axis < loops.rank() ? loops.size(axis) : 1;
  return space;
}

Strided strides_of(const Loops& loops, size_t operand) {
  Strided strided{};
  for (int axis = 0; axis < loops.rank(); ++axis)
    strided.strides[axis] = loops.stride(operand, axis);
  return strided;
}

Function::Function(Gpu& gpu, std::string_view file, std::string_view params, std::string_view body)
    : gpu_(&gpu),
      entry_(&gpu.kernels().request({std::string(file), std::string(params), std::string(body)})) {}

void Function::launch(const void* params, dim3 blocks, unsigned threads) const {
  queue(*gpu_, {gpu_->kernels().kernel_of(*entry_), blocks, threads, params});
}

void Function::launch(const void* params, int64_t count) const {
  if (count == 0) return;
  const int64_t blocks = std::min(ceil_div(count, block_threads), int64_t{32} * gpu_->processors());
  launch(params, dim3(blocks), std::min<int64_t>(count, block_threads));
}

}  // namespace tandem::cuda_backend
