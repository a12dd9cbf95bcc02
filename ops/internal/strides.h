#pragma once

#include "tandem/runtime/spec.h"

namespace tandem::detail {

/// The strides that show `x`'s elements, in row-major order, as `shape`; or nothing.
std::optional<Strides> reshaped_strides(const Spec& x, const Shape& shape);

}  // namespace tandem::detail
