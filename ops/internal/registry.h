#pragma once

#include <span>

#include "tandem/runtime/op.h"

namespace tandem {

/// Every built-in op.
std::span<const Op* const> registered_ops();

}  // namespace tandem
