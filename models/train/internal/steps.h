// The two functions that `fit` traces. Each gives the loss, then the metrics in name order.
#pragma once

#include "tandem/models/train/fit.h"

namespace tandem::detail {

/// Null unless there are several.
inline const Communicator* ranks_of(const FitOptions& options) {
  return options.communicator != nullptr && options.communicator->size() > 1 ? options.communicator
                                                                             : nullptr;
}

/// With each step's values go flags for which gradients a rank has.
inline int64_t flag_bytes(const nn::Optimizer& optimizer) {
  return size_of(f32) * std::ssize(optimizer.parameters());
}

/// The f64 count of the targets that are not padding.
Tensor counted_labels(const Tensor& target);

struct Steps {
  const nn::AnyModule& model;
  const ScoreFunction& loss;
  const FitOptions& options;
  /// Whether the output has scores of several classes for each target, once a step has run. Only
  /// then is a target a label, which may be padding.
  std::shared_ptr<bool> has_classes = std::make_shared<bool>(false);

  /// `batch` is this rank's, and has the weight `share` among all ranks'. If any rank's has
  /// padding, `labels` is the count of them all, and scores are weighted by labels.
  TensorList train(const nn::Optimizer& optimizer, const Sample& batch, double share,
                   const Tensor& labels) const;
  TensorList evaluate(const Sample& batch) const;
};

}  // namespace tandem::detail
