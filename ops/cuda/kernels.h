// The CUDA back end's entry points: one `prepare` for each kind of kernel.
#pragma once

#include "tandem/ops/cuda/gpu.h"
#include "tandem/ops/internal/fused.h"
#include "tandem/ops/internal/kernels.h"

namespace tandem::cuda_backend {

/// Fills Op::expression of the built-in elementwise ops.
void install_expressions();

KernelPtr prepare_elementwise(const KernelRequest& request);
KernelPtr prepare_fused(const KernelRequest& request);
KernelPtr prepare_program(Gpu& gpu, const Program& program, std::span<const Spec> inputs);

/// From one input to a dense output of any dtype and memory order, to which it broadcasts.
SharedKernel conversion(Gpu& gpu, const Spec& from, const Spec& to);

/// sum and mean.
KernelPtr prepare_sum(const KernelRequest& request);
/// variance, inverse_deviation and sum_squares.
KernelPtr prepare_squares(const KernelRequest& request);
/// max, min, argmax, argmin and top_indices.
KernelPtr prepare_first(const KernelRequest& request);
KernelPtr prepare_channel_sums(const KernelRequest& request);
KernelPtr prepare_softmax(const KernelRequest& request);
/// check_indices and slice_offset. They wait for the GPU, so that they can throw.
KernelPtr prepare_check(const KernelRequest& request);
KernelPtr prepare_cumsum(const KernelRequest& request);
KernelPtr prepare_suppression(const KernelRequest& request);

KernelPtr prepare_concat(const KernelRequest& request);
KernelPtr prepare_slice_at(const KernelRequest& request);
KernelPtr prepare_assign_slice(const KernelRequest& request);
KernelPtr prepare_sum_slices(const KernelRequest& request);
KernelPtr prepare_gather(const KernelRequest& request);
KernelPtr prepare_scatter_add(const KernelRequest& request);

KernelPtr prepare_matmul(const KernelRequest& request);
/// All three convolution ops.
KernelPtr prepare_conv(const KernelRequest& request);
KernelPtr prepare_pool(const KernelRequest& request);
KernelPtr prepare_random(const KernelRequest& request);

}  // namespace tandem::cuda_backend
