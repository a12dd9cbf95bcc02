#pragma once

#include <functional>

#include "tandem/models/train/callback.h"

namespace tandem {

/// The learning rate of each step, which counts from 0.
using RateFunction = std::function<double(int64_t step)>;

/// These rise evenly to `rate` over `warmup` steps, then fall to reach 0 at `steps`.
RateFunction linear_decay(double rate, int64_t steps, int64_t warmup = 0);
RateFunction cosine_decay(double rate, int64_t steps, int64_t warmup = 0);
/// Multiplies the rate by `factor` after every `interval` steps.
RateFunction step_decay(double rate, int64_t interval, double factor = 0.1);

class LearningRateScheduler final : public Callback {
 public:
  explicit LearningRateScheduler(RateFunction schedule);
  void on_step_begin(FitProgress& progress) override;

 private:
  RateFunction schedule_;
};

}  // namespace tandem
