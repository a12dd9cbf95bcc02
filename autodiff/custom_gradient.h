#pragma once

#include <functional>
#include <vector>

#include "tandem/runtime/tensor.h"

namespace tandem {

/// The result of `forward()`, which tapes do not record. They differentiate it by
/// `backward(upstream)` instead, which gives one gradient for each of `inputs`, or an undefined
/// tensor for none. `backward` runs later, so it must capture by value. To differentiate with
/// respect to a Variable, list it among the inputs.
Tensor custom_gradient(const std::vector<Tensor>& inputs, const std::function<Tensor()>& forward,
                       std::function<std::vector<Tensor>(const Tensor& upstream)> backward);

}  // namespace tandem
