#pragma once

#include <functional>
#include <vector>

#include "tandem/runtime/tensor.h"

namespace tandem {

struct GradientCheckOptions {
  double step = 1e-6;
  /// Allowed difference, relative to the larger of 1 and the finite difference.
  double tolerance = 1e-6;
};

/// Compares the tape's gradients of `function` with central differences, element by element, and
/// throws an Error that describes the first mismatch. Float inputs are cast to f64, and the others
/// are held fixed. It calls `function` twice per element, so keep the inputs small.
void check_gradients(const std::function<Tensor(const std::vector<Tensor>&)>& function,
                     const std::vector<Tensor>& inputs, const GradientCheckOptions& options = {});

}  // namespace tandem
