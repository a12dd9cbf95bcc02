// The stages of td::train, for a caller that runs one plan several times or acts between them.
#pragma once

#include "tandem/models/recipes/internal/problem.h"
#include "tandem/runtime/nan_check.h"

namespace tandem::detail {

struct TrainingPlan {
  Recipe recipe;  ///< With every default, those that depend on the data included.
  Problem problem;
};

/// Loads the data. All ranks must call it.
TrainingPlan plan_training(const Recipe& asked);

/// One model and its optimizer. Making it opens the logs.
class TrainingRun {
 public:
  /// `plan` must outlive this.
  explicit TrainingRun(const TrainingPlan& plan);

  /// Only this watches Recipe::interrupt.
  void fit();
  /// Measures a detector.
  TrainedModel finish();

 private:
  const Problem* problem_;
  TrainedModel trained_;
  std::unique_ptr<nn::Optimizer> optimizer_;
  FitOptions options_;
  std::optional<NanCheck> nan_check_;
};

}  // namespace tandem::detail
