// What the GPU's kernels share.
#pragma once

#include "tandem/ops/cuda/device/params.h"
#include "tandem/ops/cuda/gpu.h"
#include "tandem/ops/internal/kernels.h"

namespace tandem::cuda_backend {

AddKernels add_algebra, add_convolutions, add_copies, add_draws, add_pools, add_products,
    add_quantized, add_reductions, add_suppressions, add_attention;

/// Runs a Program on inputs of these specs.
KernelPtr prepare_program(Gpu& gpu, const detail::Program& program, std::span<const Spec> inputs);

/// For ops::fused, with a FusedReduction as its payload, and for the ops that one can hold.
KernelPtr prepare_reduction(const KernelRequest& request);

/// From one input to a dense output of any dtype and memory order, to which it broadcasts.
SharedKernel conversion(Gpu& gpu, const Spec& from, const Spec& to);

/// The element's type in device source.
const char* type_name(DType dtype);

IndexSpace space_of(const Loops& loops);
/// With no data yet.
Strided strides_of(const Loops& loops, size_t operand);

/// A compiled KernelSource.
class Function {
 public:
  Function(Gpu& gpu, std::string_view file, std::string_view params, std::string_view body);

  void launch(const void* params, dim3 blocks, unsigned threads) const;

  /// For a body that calls `for_each_index(count, ...)`.
  void launch(const void* params, int64_t count) const;

 private:
  Gpu* gpu_;
  CompiledKernels::Entry* entry_;
};

}  // namespace tandem::cuda_backend
