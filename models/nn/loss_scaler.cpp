#include "tandem/models/nn/loss_scaler.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/reduce.h"

namespace tandem::nn {
namespace {

// A scale of 0 or infinity could never recover.
constexpr double least_scale = 0x1p-64;
constexpr double most_scale = 0x1p64;

}  // namespace

LossScaler::LossScaler(const LossScalerOptions& options)
    : options_(options),
      scale_(full({}, options.scale), false),
      clean_steps_(zeros({}, i64)),
      skipped_steps_(zeros({}, i64)) {
  if (!(options.scale >= least_scale) || options.scale > most_scale ||
      options.growth_interval < 0) {
    fail("LossScaler: got a scale of {} and an interval of {}; use 2^-64 to 2^64, and 0 or more",
         options.scale, options.growth_interval);
  }
}

Tensor LossScaler::scale(const Tensor& loss) const { return loss * scale_; }

LossScaler::Unscaled LossScaler::unscale(TensorSpan gradients) const {
  const Tensor inverse = 1 / scale_.value();
  TensorList unscaled(gradients.begin(), gradients.end());
  // One infinity or NaN among the elements spoils their sum.
  Tensor total = zeros({}, f64);
  for (Tensor& gradient : unscaled) {
    if (!gradient.defined()) continue;
    const Tensor wide = detail::widened(gradient);
    if (is_dynamic()) total += sum(wide);
    gradient = wide * inverse;
  }
  return {std::move(unscaled), isfinite(total)};
}

void LossScaler::update(const Tensor& are_finite, UndoLog& undo) const {
  if (!is_dynamic()) return;
  const NoGrad no_grad;
  for (const auto& [variable, before] : undo.take())
    variable.assign(where(are_finite, variable, before));
  const Tensor grows = clean_steps_ >= options_.growth_interval;
  const Tensor factor = where(are_finite, where(grows, 2.0, 1.0), 0.5);
  scale_.assign(clip(scale_ * factor, least_scale, most_scale));
  clean_steps_.assign(where(are_finite, where(grows, 0, clean_steps_ + 1), 0));
  skipped_steps_.assign(skipped_steps_ + logical_not(are_finite));
  undo.take();  // So that one log can serve the next step too.
}

std::vector<NamedVariable> LossScaler::state() const {
  return {{"scale", scale_}, {"clean_steps", clean_steps_}, {"skipped_steps", skipped_steps_}};
}

}  // namespace tandem::nn
