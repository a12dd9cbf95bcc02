#pragma once

#include <span>

#include "tandem/runtime/op.h"

namespace tandem::detail {

/// Runs a kernel or view op now, below every listener.
void execute(const Op& op, Inputs inputs, const Attrs& attrs, std::span<Tensor> outputs);

/// Runs a one-output op whose kernel may overwrite input 0, into that input's memory. The caller
/// is its sole owner.
void execute_in_place(const Op& op, Inputs inputs, const Attrs& attrs);

}  // namespace tandem::detail
