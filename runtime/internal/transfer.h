// Moving values between the CPU and a device, below the dispatcher.
#pragma once

#include "tandem/runtime/op.h"

namespace tandem::detail {

/// The device that a call runs on: that of its operands that are not on the CPU. Those that are may
/// be single numbers, or indices and masks of any size. Throws for any other mixture.
Device device_of(const Signature& call);

/// The kernel of ops::transfer.
KernelPtr prepare_transfer(const Spec& source, Device target);

/// `kernel`, which first uploads those of `inputs` that are on the CPU.
KernelPtr with_uploads(KernelPtr kernel, std::span<const Spec> inputs, Device device);

/// `tensor` on `device`, with its strides, unseen by any listener. One of the two is the CPU.
Tensor copy_to(const Tensor& tensor, Device device);

/// The bits of a one-element tensor on any device.
uint64_t bits_of(const Tensor& tensor);

}  // namespace tandem::detail
