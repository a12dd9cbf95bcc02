// The callbacks that save a run, or watch its scores. See also schedules.h and reporting.h.
#pragma once

#include "tandem/models/train/callback.h"

namespace tandem {

struct CheckpointOptions {
  ModelDescription description = {};
  int64_t every_steps = 0;  ///< 0 for never.
  double every_seconds = 60;
};

/// Writes one file, over and over: after each epoch, at the end, and as the options say.
class SaveCheckpoints final : public Reporter {
 public:
  explicit SaveCheckpoints(std::filesystem::path path, CheckpointOptions options = {});

  /// Throws if the file could not be written, before any work is at stake.
  void on_begin(FitProgress& progress) override;
  void on_step_end(FitProgress& progress) override;
  void on_epoch_end(FitProgress& progress) override { save(progress); }
  void on_end(FitProgress& progress) override { save(progress); }

 private:
  void save(FitProgress& progress);

  std::filesystem::path path_;
  CheckpointOptions options_;
  double saved_at_ = 0;
};

struct PlateauOptions {
  std::string score = "val_loss";
  bool higher_is_better = false;
  int64_t patience = 3;  ///< Epochs in a row with no gain.
  double min_delta = 0;  ///< A smaller gain is none.
};

namespace detail {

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

}  // namespace detail

class EarlyStopping final : public detail::PlateauCallback {
 public:
  explicit EarlyStopping(const PlateauOptions& options = {});
  void on_begin(FitProgress& progress) override;
  void on_epoch_end(FitProgress& progress) override;
};

/// A LearningRateScheduler would undo it.
class ReduceLROnPlateau final : public detail::PlateauCallback {
 public:
  explicit ReduceLROnPlateau(const PlateauOptions& options = {}, double factor = 0.1);
  void on_epoch_end(FitProgress& progress) override;

 private:
  double factor_;
};

}  // namespace tandem
