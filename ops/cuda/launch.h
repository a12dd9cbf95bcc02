// Our own kernels, from the host's side.
#pragma once

#include "tandem/ops/cuda/device/params.h"
#include "tandem/ops/cuda/gpu.h"
#include "tandem/ops/internal/loops.h"

namespace tandem::cuda_backend {

/// The element's type in device source.
const char* type_name(DType dtype);

IndexSpace space_of(const Loops& loops);
/// With no data yet.
Strided strides_of(const Loops& loops, size_t operand);

/// A kernel that runs `body` on its parameter `p`, of type `params`. It may use `file`, if given.
class Function {
 public:
  Function(Gpu& gpu, std::string_view file, std::string_view params, std::string_view body);

  void launch(const void* params, dim3 blocks, unsigned threads) const;

  /// For a body that calls `for_each_index(count, ...)`.
  void launch(const void* params, int64_t count) const;

 private:
  Gpu* gpu_;
  cudaKernel_t kernel_;
};

}  // namespace tandem::cuda_backend
