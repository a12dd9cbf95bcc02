// What the back ends share.
#pragma once

#include "tandem/runtime/internal/backend.h"

namespace tandem {

using SharedKernel = std::shared_ptr<const Kernel>;

/// Runs a kernel of one input and one output that needs no workspace.
inline void convert(const Kernel& kernel, const void* source, void* target) {
  kernel.run({&source, &target, nullptr});
}

/// Gives each of the ops this kernel.
inline void add(KernelTable& table, PrepareKernel prepare, std::initializer_list<const Op*> ops) {
  for (const Op* op : ops) table[op] = prepare;
}

}  // namespace tandem
