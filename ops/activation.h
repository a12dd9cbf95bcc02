// Activations. An integer or bool input is cast to f32 first, and NaN stays NaN.
#pragma once

#include "tandem/runtime/dispatch.h"

namespace tandem {

Tensor relu(const Tensor& x);
/// ReLU, at most 6. Its gradient is 0 at both corners.
Tensor relu6(const Tensor& x);
Tensor leaky_relu(const Tensor& x, double slope = 0.01);
Tensor sigmoid(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor silu(const Tensor& x);
/// The exact form, with erf.
Tensor gelu(const Tensor& x);
/// GPT-2's approximation.
Tensor gelu_tanh(const Tensor& x);
Tensor softplus(const Tensor& x);

namespace ops {
extern const Op relu, leaky_relu;
}  // namespace ops

}  // namespace tandem
