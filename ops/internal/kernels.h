// What the back ends share.
#pragma once

#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/internal/loops.h"
#include "tandem/ops/internal/program.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/rounding.h"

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

/// Each file of kernels ends with one of these.
using AddKernels = void(KernelTable&);

/// A table that is never destroyed.
inline const KernelTable& table_of(std::initializer_list<AddKernels*> families) {
  auto* const table = new KernelTable;
  for (AddKernels* family : families) family(*table);
  return *table;
}

/// The kept or the reduced axes of `x`, in memory order. The output is dense in that order, so a
/// position among the kept axes is also an offset into it.
inline Loops reduction_loops(const Spec& x, int64_t mask, bool reduced,
                             const std::vector<Strides>& operands) {
  Dims axes;
  for (const int64_t axis : x.memory_order()) {
    if (ReduceAttrs{mask, 0}.reduces(axis) == reduced) axes.push_back(axis);
  }
  return {x.shape(), axes, operands};
}

/// A random value has as many bits as its dtype's significand, so that none rounds up to 1.
constexpr int significand_bits(DType dtype) {
  return dtype == f64 ? 53 : dtype == f32 ? 24 : dtype == f16 ? 11 : 8;
}

}  // namespace tandem
