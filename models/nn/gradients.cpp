#include "tandem/models/nn/gradients.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/math.h"
#include "tandem/ops/reduce.h"

namespace tandem::nn {
namespace {

using detail::widened;

TensorList each(TensorSpan gradients, const auto& change) {
  TensorList changed(gradients.begin(), gradients.end());
  for (Tensor& gradient : changed) {
    if (gradient.defined()) gradient = change(widened(gradient));
  }
  return changed;
}

}  // namespace

Tensor grad_norm(TensorSpan gradients) {
  Tensor total = zeros({});
  for (const Tensor& gradient : gradients) {
    if (gradient.defined()) total += sum(square(widened(gradient)));
  }
  return sqrt(total);
}

TensorList clip_grad_norm(TensorSpan gradients, double max_norm) {
  if (!(max_norm > 0)) fail("clip_grad_norm: the norm is {}; use more than 0", max_norm);
  const Tensor factor = minimum(max_norm / (grad_norm(gradients) + 1e-6), 1);
  return each(gradients, [&](const Tensor& g) { return g * cast(factor, g.dtype()); });
}

TensorList clip_grad_value(TensorSpan gradients, double limit) {
  if (!(limit > 0)) fail("clip_grad_value: the limit is {}; use more than 0", limit);
  return each(gradients, [&](const Tensor& g) { return minimum(maximum(g, -limit), limit); });
}

void accumulate(TensorList& sums, TensorSpan gradients) {
  if (sums.empty()) sums.resize(gradients.size());
  if (sums.size() != gradients.size()) {
    fail("accumulate: got {} gradient(s) for {} sum(s); pass one for each parameter every time",
         gradients.size(), sums.size());
  }
  for (size_t i = 0; i < sums.size(); ++i) {
    if (!gradients[i].defined()) continue;
    sums[i] = sums[i].defined() ? sums[i] + gradients[i] : widened(gradients[i]);
  }
}

}  // namespace tandem::nn
