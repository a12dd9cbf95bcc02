// The two functions that `fit` traces. Each gives the loss, then the metrics in name order.
#pragma once

#include "tandem/models/train/fit.h"

namespace tandem::detail {

struct Steps {
  const nn::AnyModule& model;
  const ScoreFunction& loss;
  const FitOptions& options;

  TensorList train(const nn::Optimizer& optimizer, const Sample& batch) const;
  TensorList evaluate(const Sample& batch) const;
};

}  // namespace tandem::detail
