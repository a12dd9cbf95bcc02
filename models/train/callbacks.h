// The callbacks that steer a run. Those that report on it are in reporting.h.
#pragma once

#include <chrono>
#include <functional>

#include "tandem/models/train/callback.h"

namespace tandem {

struct CheckpointOptions {
  ModelDescription description = {};
  int64_t every_steps = 0;  ///< 0 for never.
  double every_seconds = 60;
};

/// Writes one file, over and over: after each epoch, at the end, and as the options say.
class SaveCheckpoints final : public Callback {
 public:
  explicit SaveCheckpoints(std::filesystem::path path, CheckpointOptions options = {});

  /// Throws if the file could not be written, before any work is at stake.
  void on_begin(FitProgress& progress) override;
  void on_step(FitProgress& progress) override;
  void on_epoch(FitProgress& progress) override { save(progress); }
  void on_end(FitProgress& progress) override { save(progress); }

 private:
  void save(FitProgress& progress);

  std::filesystem::path path_;
  CheckpointOptions options_;
  std::chrono::steady_clock::time_point saved_at_;
};

/// The learning rate of each step, which counts from 0.
using RateFunction = std::function<double(int64_t step)>;

/// These rise evenly to `rate` over `warmup` steps, then fall to reach 0 at `steps`.
RateFunction linear_decay(double rate, int64_t steps, int64_t warmup = 0);
RateFunction cosine_decay(double rate, int64_t steps, int64_t warmup = 0);
/// Multiplies the rate by `factor` after every `interval` steps.
RateFunction step_decay(double rate, int64_t interval, double factor = 0.1);

class RateSchedule final : public Callback {
 public:
  explicit RateSchedule(RateFunction schedule) : schedule_(std::move(schedule)) {}
  void before_step(FitProgress& progress) override;

 private:
  RateFunction schedule_;
};

struct PlateauOptions {
  std::string score = "val_loss";
  bool higher_is_better = false;
  int64_t patience = 3;  ///< Epochs in a row with no gain.
  double min_delta = 0;  ///< A smaller gain is none.
};

/// Counts the epochs since a score last improved.
class PlateauCallback : public Callback {
 public:
  std::vector<nn::NamedVariable> state() const override;

 protected:
  PlateauCallback(std::string name, PlateauOptions options);
  void note(const FitProgress& progress) const;
  bool is_out_of_patience() const;
  void start_waiting_again() const;

 private:
  std::string name_;
  PlateauOptions options_;
  Variable best_, waited_;
};

class EarlyStopping final : public PlateauCallback {
 public:
  explicit EarlyStopping(const PlateauOptions& options = {})
      : PlateauCallback("early_stopping", options) {}
  void on_begin(FitProgress& progress) override;
  void on_epoch(FitProgress& progress) override;
};

/// A RateSchedule would undo it.
class ReduceRateOnPlateau final : public PlateauCallback {
 public:
  explicit ReduceRateOnPlateau(const PlateauOptions& options = {}, double factor = 0.1)
      : PlateauCallback("reduce_rate", options), factor_(factor) {}
  void on_epoch(FitProgress& progress) override;

 private:
  double factor_;
};

}  // namespace tandem
