#pragma once

#include "tandem/ops/window.h"
#include "tandem/runtime/dispatch.h"

namespace tandem {

struct ConvOptions {
  Size2d stride = 1;
  Padding2d padding = 0;
  Size2d dilation = 1;
  int64_t groups = 1;
};

/// Cross-correlates `x` [N,C,H,W] with `weight` [out,C/groups,kh,kw], and adds `bias` [out] if it
/// is defined. The result is NCHW by shape and channels-last in memory; a GPU keeps a
/// row-major input's order.
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const ConvOptions& options = {});

/// The transpose of that convolution, for `weight` [C,out/groups,kh,kw]. `output_padding` adds rows
/// and columns at the bottom and the right.
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvOptions& options = {}, Size2d output_padding = 0);

namespace ops {
/// Inputs: (x, weight), (upstream, weight) and (x, upstream).
extern const Op conv2d, conv2d_input_gradient, conv2d_weight_gradient;
}  // namespace ops

}  // namespace tandem
