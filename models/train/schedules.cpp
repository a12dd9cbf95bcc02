#include "tandem/models/train/schedules.h"

#include <cmath>
#include <numbers>

#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

// `shape` maps the fraction of the decay that is done to a fraction of the rate.
RateFunction decay(double rate, int64_t steps, int64_t warmup, double (*shape)(double)) {
  return [=](int64_t step) {
    if (step < warmup) return rate * static_cast<double>(step + 1) / static_cast<double>(warmup);
    if (step >= steps) return 0.0;
    return rate * shape(static_cast<double>(step - warmup) / static_cast<double>(steps - warmup));
  };
}

}  // namespace

RateFunction linear_decay(double rate, int64_t steps, int64_t warmup) {
  return decay(rate, steps, warmup, [](double done) { return 1 - done; });
}

RateFunction cosine_decay(double rate, int64_t steps, int64_t warmup) {
  return decay(rate, steps, warmup,
               [](double done) { return (1 + std::cos(std::numbers::pi * done)) / 2; });
}

RateFunction step_decay(double rate, int64_t interval, double factor) {
  if (interval < 1) fail("step_decay: the interval is {}; use 1 or more", interval);
  return [=](int64_t step) {
    const int64_t decays = step / interval;
    return rate * std::pow(factor, decays);
  };
}

LearningRateScheduler::LearningRateScheduler(RateFunction schedule)
    : schedule_(std::move(schedule)) {}

void LearningRateScheduler::on_step_begin(FitProgress& progress) {
  progress.optimizer.set_learning_rate(schedule_(progress.step));
}

}  // namespace tandem
