// What the back ends share.
#pragma once

#include "tandem/runtime/op.h"

namespace tandem {

using SharedKernel = std::shared_ptr<const Kernel>;

/// Runs a kernel of one input and one output that needs no workspace.
inline void convert(const Kernel& kernel, const void* source, void* target) {
  kernel.run({&source, &target, nullptr});
}

template <DeviceKind Kind>
void install_on(PrepareKernel prepare, std::initializer_list<const Op*> ops) {
  for (const Op* op : ops) op->kernels[static_cast<size_t>(Kind)] = prepare;
}

}  // namespace tandem
