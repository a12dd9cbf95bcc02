// Exchanging tensors with other libraries, on the CPU or a GPU, with no copy.
#pragma once

#include "tandem/runtime/tensor.h"

// Of <dlpack/dlpack.h>. The second came with DLPack 1, which deprecates the first.
struct DLManagedTensor;
struct DLManagedTensorVersioned;

namespace tandem {

/// Waits for the values. The receiver calls the deleter once, from any thread, and never writes to
/// the memory: other tensors may share it.
DLManagedTensor* to_dlpack(const Tensor& tensor);
/// The same, marked as read-only.
DLManagedTensorVersioned* to_dlpack_versioned(const Tensor& tensor);

/// Takes `managed` over, also if it throws, and borrows its memory as `from_buffer` does. Work that
/// writes it on a GPU must have ended.
Tensor from_dlpack(DLManagedTensor* managed);
/// The same. It refuses any major version but 1.
Tensor from_dlpack(DLManagedTensorVersioned* managed);

}  // namespace tandem
