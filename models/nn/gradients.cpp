#include "tandem/models/nn/gradients.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/internal/statistics.h"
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

bool has_f64(TensorSpan gradients) {
  return std::ranges::any_of(gradients,
                             [](const Tensor& g) { return g.defined() && g.dtype() == f64; });
}

// Of the gradients, each divided by `unit` if that is defined.
Tensor norm_in(TensorSpan gradients, const Tensor& unit) {
  Tensor total = zeros({}, f64);
  for (const Tensor& gradient : gradients) {
    if (gradient.defined())
      total += detail::sum_squares(unit.defined() ? gradient / unit : gradient);
  }
  return sqrt(total);
}

// An f64 holds the square of any narrower float. Its own values are first scaled to 1 or less.
Tensor norm_in_f64(TensorSpan gradients) {
  if (!has_f64(gradients)) return norm_in(gradients, {});
  Tensor largest = zeros({}, f64);
  for (const Tensor& gradient : gradients) {
    if (gradient.defined() && gradient.numel() != 0)
      largest = maximum(largest, max(abs(stop_gradient(gradient))));
  }
  const Tensor unit = where(logical_and(largest > 0, isfinite(largest)), largest, 1);
  return norm_in(gradients, unit) * unit;
}

}  // namespace

Tensor grad_norm(TensorSpan gradients) {
  return cast(norm_in_f64(gradients), has_f64(gradients) ? f64 : f32);
}

TensorList clip_grad_norm(TensorSpan gradients, double max_norm) {
  if (!(max_norm > 0)) fail("clip_grad_norm: the norm is {}; use more than 0", max_norm);
  const Tensor factor = minimum(max_norm / (norm_in_f64(gradients) + 1e-6), 1);
  const Tensor narrow = cast(factor, f32);
  return each(gradients, [&](const Tensor& g) { return g * (g.dtype() == f64 ? factor : narrow); });
}

TensorList clip_grad_value(TensorSpan gradients, double limit) {
  if (!(limit > 0)) fail("clip_grad_value: the limit is {}; use more than 0", limit);
  return each(gradients, [&](const Tensor& g) { return clip(g, -limit, limit); });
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
