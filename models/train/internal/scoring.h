// What `fit` and `evaluate` share: feeding a step its batches, and averaging its scores over them.
#pragma once

#include "tandem/graph/trace.h"
#include "tandem/models/train/internal/steps.h"
#include "tandem/models/train/loader.h"

namespace tandem::detail {

inline bool is_interrupted(const FitOptions& options) {
  return options.interrupt != nullptr && options.interrupt->load();
}

/// With the options' workers, for this rank's share.
Loader loader_for(const Dataset& data, LoaderOptions own, const FitOptions& options);

std::vector<double> summed_over_ranks(const std::vector<double>& own, const FitOptions& options);

/// A batch's targets, and those among them that are not padding.
struct LabelCounts {
  double all = 1, counted = 1;
};

inline bool may_be_padded(const Tensor& target) {
  return target.dtype() == i64 || target.dtype() == i32;
}

LabelCounts label_counts(const Tensor& target);

/// Means of a step's results, weighted by examples. Padding is no part of one.
class Means {
 public:
  explicit Means(const Steps& steps);

  /// Returns the step's own scores.
  Scores add(const TensorList& values, int64_t examples, const LabelCounts& labels);
  Scores get() const;
  /// The same means, with the count rounded up, as a checkpoint holds it.
  std::vector<double> sums_over_whole_examples() const;

  const std::vector<std::string>& names() const { return names_; }
  void clear() { sums.assign(names_.size() + 1, 0); }

  std::vector<double> sums;  ///< The count of examples is last.

 private:
  std::vector<std::string> names_;
  std::shared_ptr<const bool> has_classes_;
};

using FedStep = std::function<TensorList(const Sample& batch, double share, const Tensor& labels)>;

/// Batches go to the model's device first.
FedStep fed(const Steps& steps, const auto& function) {
  const std::vector<nn::NamedVariable> state = steps.model.state();
  return [traced = trace(function, steps.options.mode),
          device = state.empty() ? default_device() : state[0].variable.spec().device()](
             const Sample& batch, double share, const Tensor& labels) {
    return traced(batch.map([&](const Tensor& x) { return x.to(device); }), share,
                  labels.defined() ? labels.to(device) : labels);
  };
}

FedStep evaluation_step(const Steps& steps);

/// Nothing if it is interrupted.
std::optional<Scores> scores_over(const Dataset& data, const FedStep& step, const Steps& steps);

}  // namespace tandem::detail
