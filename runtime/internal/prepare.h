// From a call's specs to its output specs and its kernel. Both executors come through here.
#pragma once

#include <span>
#include <vector>

#include "tandem/runtime/op.h"
#include "tandem/runtime/profiler.h"

namespace tandem::detail {

/// Runs the shape rule or view rule, and checks what it gives.
std::vector<Spec> output_specs(const Signature& call);

[[noreturn]] void throw_output_count(const Op& op, size_t given, size_t wanted);

inline void require_output_count(const Op& op, size_t given, size_t wanted) {
  if (given != wanted) throw_output_count(op, given, wanted);
}

Work work_of(const Signature& call, std::span<const Spec> outputs);

/// Prepares the kernel under this thread's settings.
KernelPtr prepare_kernel(const Signature& call, std::span<const Spec> outputs);

}  // namespace tandem::detail
