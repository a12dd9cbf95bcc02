// What `fit` tells its callbacks, and what they may ask of it.
#pragma once

#include <map>

#include "tandem/models/io/checkpoint.h"
#include "tandem/models/nn/loss_scaler.h"
#include "tandem/models/nn/optimizers.h"

namespace tandem {

/// "loss" and each metric, by name.
using Scores = std::map<std::string, double>;

struct FitProgress {
  const nn::Optimizer& optimizer;
  const nn::LossScaler* scaler;  ///< May be null.
  int64_t total_steps;
  int64_t steps_per_epoch;

  int64_t step = 0;         ///< Steps done, across epochs and resumptions.
  int64_t epoch = 0;        ///< Whole epochs done.
  int64_t examples = 0;     ///< In the latest step, on all ranks.
  Scores step_scores = {};  ///< Of the latest step alone.
  /// Means over the epoch so far. After validation, also that data's, as `val_loss` and so on.
  Scores epoch_scores = {};

  bool is_interrupted = false;  ///< By FitOptions::interrupt, on any rank.
  bool should_stop = false;     ///< Set it, on any rank, to end the run.

  /// Checkpoints to write once every callback has heard of the step, and of the epoch that it ends.
  std::map<std::filesystem::path, ModelDescription> checkpoints = {};
};

/// Callbacks are called in the order given, on the thread that called `fit`.
class Callback {
 public:
  Callback() = default;
  Callback(const Callback&) = delete;
  Callback& operator=(const Callback&) = delete;
  virtual ~Callback() = default;

  /// A resumed run has its state back by now.
  virtual void on_begin(FitProgress& /*progress*/) {}
  virtual void on_step_begin(FitProgress& /*progress*/) {}
  virtual void on_step_end(FitProgress& /*progress*/) {}
  /// After each whole epoch's validation, and after that of a run that ends within an epoch.
  virtual void on_scores(FitProgress& /*progress*/) {}
  /// After `on_scores`, for whole epochs only.
  virtual void on_epoch_end(FitProgress& /*progress*/) {}
  /// Not called if the run throws.
  virtual void on_end(FitProgress& /*progress*/) {}

  /// What a checkpoint must keep for this to carry on alike, under names of its own.
  virtual std::vector<nn::NamedVariable> state() const { return {}; }
};

/// A callback that only prints or saves. Among several ranks, only rank 0 calls it.
class Reporter : public Callback {};

}  // namespace tandem
