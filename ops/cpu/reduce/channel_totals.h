// Sums in each channel of a channels-last image, gathered a block of pixels at a time. Each block
// has totals of its own, which are added in order, so it does not matter which thread takes one.
#pragma once

#include "tandem/ops/cpu/kernels.h"

namespace tandem::cpu_backend {

/// For `channel_moments`, `channel_sums`, or a `sum` over all axes but the channels'.
class ChannelTotals {
 public:
  ChannelTotals() = default;
  /// For a call of the op itself, in this many blocks.
  ChannelTotals(const KernelRequest& request, int64_t blocks);
  /// For the reduction, if any, that ends an f32 convolution's epilogue. It adds to the workspace.
  ChannelTotals(const KernelRequest& convolution, int64_t blocks, int64_t& workspace_bytes);

  explicit operator bool() const { return op != nullptr; }

  /// Takes in some channels of the convolution's output pixels that start at these offsets. In each
  /// run, every channel of every block is given once, if only with no pixels.
  void add(const Buffers& buffers, int64_t block, std::span<const int64_t> pixels,
           Range columns) const;
  /// Then this writes the results.
  void finish(const Buffers& buffers) const;

  /// A count of pixels, and for each channel a centre and two sums.
  int64_t block_bytes() const;

  const Op* op = nullptr;
  double eps = 0;
  int64_t pixels = 0, channels = 0, blocks = 0;
  int64_t x_pitch = 0;  ///< Of the image that is centred.
  int parts = 1;
  int x_input = 0;  ///< Of `channel_sums`; its centre follows it.
  int first_output = 0;
  int64_t workspace_offset = 0;
};

/// Marks a convolution's kernel that runs the call's reduction itself.
class ReducingKernel : public Kernel {};

/// What `prepare` gives for a convolution's first output, and then its reduction, if that is due.
KernelPtr prepare_with_reduction(const KernelRequest& request, PrepareKernel prepare);

}  // namespace tandem::cpu_backend
