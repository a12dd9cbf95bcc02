#pragma once

#include <span>

#include "tandem/runtime/op.h"

namespace tandem::detail {

/// Runs a kernel or view op below every listener: now, or on the async stream.
void execute(const Op& op, Inputs inputs, const Attrs& attrs, std::span<Tensor> outputs);

/// Runs a one-output op whose kernel may overwrite input 0, into that input's memory. The caller
/// is its sole owner.
void execute_in_place(const Op& op, Inputs inputs, const Attrs& attrs);

/// Waits for the inputs, packs one if asked, and runs the kernel with a workspace: by default, a
/// new one.
void run_kernel(const char* name, const Kernel& kernel, Inputs inputs,
                std::span<const Tensor> outputs, std::byte* workspace = nullptr);

void require_no_nan(const Op& op, Inputs inputs, std::span<const Tensor> outputs);

}  // namespace tandem::detail
