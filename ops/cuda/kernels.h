// What the GPU's kernels share.
#pragma once

#include "tandem/ops/cuda/gpu.h"
#include "tandem/ops/internal/kernels.h"
#include "tandem/ops/internal/program.h"

namespace tandem::cuda_backend {

/// Each file of kernels ends with one of these.
using AddKernels = void(KernelTable&);
AddKernels add_convolutions, add_copies, add_draws, add_pools, add_products, add_reductions,
    add_suppressions;

/// Runs a Program on inputs of these specs.
KernelPtr prepare_program(Gpu& gpu, const detail::Program& program, std::span<const Spec> inputs);

/// From one input to a dense output of any dtype and memory order, to which it broadcasts.
SharedKernel conversion(Gpu& gpu, const Spec& from, const Spec& to);

}  // namespace tandem::cuda_backend
