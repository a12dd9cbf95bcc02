// The callbacks that report on a run.
#pragma once

#include <iosfwd>

#include "tandem/models/train/callback.h"
#include "tandem/models/train/logs.h"

namespace tandem {

/// Shows the rate, the time left and the epoch's mean scores. On a terminal it redraws one line;
/// otherwise it prints one every ten seconds. Each epoch's scores get a line of their own.
class ProgressBar final : public Reporter {
 public:
  /// `stream` must outlive this.
  explicit ProgressBar(std::ostream& stream, bool is_terminal = false)
      : stream_(&stream), is_terminal_(is_terminal) {}
  ~ProgressBar() override { erase(); }
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void on_begin(FitProgress& progress) override;
  void on_step_end(FitProgress& progress) override;
  void on_scores(FitProgress& progress) override;
  void on_end(FitProgress& /*progress*/) override { erase(); }

 private:
  void erase();

  std::ostream* stream_;
  bool is_terminal_;
  bool is_drawn_ = false;
  double began_ = 0, shown_ = 0;
  int64_t steps_ = 0, examples_ = 0;
};

/// Each step, logs `current_examples_per_sec`, since the step before, and
/// `average_examples_per_sec`, since the run began. Both count tracing and validation.
class ExamplesPerSecond final : public Reporter {
 public:
  explicit ExamplesPerSecond(std::shared_ptr<ScalarWriter> writer);

  void on_begin(FitProgress& progress) override;
  void on_step_end(FitProgress& progress) override;

 private:
  std::shared_ptr<ScalarWriter> writer_;
  double began_ = 0, previous_ = 0;
  int64_t examples_ = 0;
};

/// Logs each step's own scores as `train_loss` and so on. After an epoch it logs the epoch's means
/// under those names too, and the validation scores as plain `loss` and so on.
class LogMetrics final : public Reporter {
 public:
  explicit LogMetrics(std::shared_ptr<ScalarWriter> writer);

  void on_step_end(FitProgress& progress) override;
  void on_scores(FitProgress& progress) override;

 private:
  std::shared_ptr<ScalarWriter> writer_;
};

/// Logs each step's own `loss` and metrics, `learning_rate` and any `loss_scale`. After an epoch it
/// logs `epoch_loss`, `val_loss` and so on.
class LogToTensorBoard final : public Reporter {
 public:
  explicit LogToTensorBoard(std::shared_ptr<TensorBoardWriter> writer);

  void on_begin(FitProgress& progress) override { writer_->restart_at(progress.step + 1); }
  void on_step_end(FitProgress& progress) override;
  void on_scores(FitProgress& progress) override;

 private:
  std::shared_ptr<TensorBoardWriter> writer_;
};

}  // namespace tandem
