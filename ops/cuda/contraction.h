// What matmul and convolution share: operands in the forms that a library takes, and the epilogue.
#pragma once

#include "tandem/ops/cuda/kernels.h"
#include "tandem/ops/internal/fusion.h"

namespace tandem::cuda_backend {

/// The largest power of two, up to `most`, that divides every address.
inline int64_t alignment_of(std::initializer_list<const void*> addresses, int64_t most) {
  auto bits = static_cast<uintptr_t>(most);
  for (const void* address : addresses) bits |= reinterpret_cast<uintptr_t>(address);
  return static_cast<int64_t>(bits & -bits);
}

class ContractionKernel : public Kernel {
 protected:
  explicit ContractionKernel(const KernelRequest& request) : gpu(&Gpu::of(request)) {}

  /// Returns its offset in the workspace.
  int64_t reserve(int64_t bytes);

  /// Has operand 0 or 1 converted to the dense `wanted`, unless it is that. A weight is packed.
  void take_as(const KernelRequest& request, int input, const Spec& wanted);

  /// Converts the operand if it must, and gives its address.
  const void* operand(const Buffers& buffers, int input) const;

  /// Has `finish` run the steps that are left. Most libraries' ReLUs turn NaN into 0, so a ReLU
  /// is left among them.
  void finish_with(const detail::StepMatcher& steps);
  void finish(const Buffers& buffers) const;

  Gpu* gpu;

 private:
  std::array<SharedKernel, 2> conversions_;
  std::array<int64_t, 2> offsets_{};
  SharedKernel epilogue_;
  size_t inputs_ = 0;
};

}  // namespace tandem::cuda_backend
