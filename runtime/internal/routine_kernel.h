#pragma once

#include "tandem/runtime/kernel.h"

namespace tandem::detail {

/// A kernel that is one call of a routine, as most small elementwise ops are. The dispatcher makes
/// that call itself.
struct RoutineKernel final : Kernel {
  RoutineKernel(Routine routine, int64_t count) : routine(routine), count(count) {}
  void run(const Buffers& buffers) const override {
    routine(buffers.inputs, buffers.outputs[0], count);
  }

  Routine routine;
  int64_t count;
};

}  // namespace tandem::detail
