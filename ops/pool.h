// Pooling of [N,C,H,W] floats. Results have the memory order that conv2d gives.
#pragma once

#include <optional>

#include "tandem/ops/window.h"
#include "tandem/runtime/dispatch.h"

namespace tandem {

struct PoolOptions {
  std::optional<Size2d> stride = std::nullopt;  ///< By default, the window's size.
  Padding2d padding = 0;                        ///< Less than the window on every side.
  bool count_include_pad = true;                ///< Whether an average counts padding as zeros.
};

/// NaN wins. The gradient goes to the first largest element of each window.
Tensor max_pool2d(const Tensor& x, Size2d size, const PoolOptions& options = {});
Tensor avg_pool2d(const Tensor& x, Size2d size, const PoolOptions& options = {});

namespace ops {
extern const Op max_pool2d, avg_pool2d, avg_pool2d_gradient;
/// Inputs (values, x). One sends each window's value to where `x` is largest; the other fetches
/// it from there. They are each other's gradients.
extern const Op max_pool2d_gradient, max_pool2d_select;
}  // namespace ops

}  // namespace tandem
