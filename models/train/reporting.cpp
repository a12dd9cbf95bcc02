#include "tandem/models/train/reporting.h"

#include <cmath>
#include <ostream>

#include "tandem/runtime/internal/clock.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem {
namespace {

using detail::steady_seconds;

constexpr std::string_view validation_prefix = "val_";

double seconds_since(double start) { return steady_seconds() - start; }

std::string clock_text(double seconds) {
  const int64_t whole = std::llround(std::min(seconds, 1e12));
  return whole < 3600 ? fmt::format("{}:{:02}", whole / 60, whole % 60)
                      : fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string position_text(const FitProgress& progress) {
  return fmt::format("epoch {}/{}, step {}/{}", ceil_div(progress.step, progress.steps_per_epoch),
                     ((progress.total_steps - 1) / progress.steps_per_epoch) + 1, progress.step,
                     progress.total_steps);
}

std::string scores_text(const Scores& scores) {
  std::string text;
  for (const auto& [name, value] : scores) {
    const char* kind = name.starts_with(validation_prefix) ? "" : "mean ";
    text += fmt::format(", {}{} {:.4g}", kind, name, value);
  }
  return text;
}

}  // namespace

void ProgressBar::on_begin(FitProgress& /*progress*/) {
  began_ = shown_ = steady_seconds();
  steps_ = examples_ = 0;
}

void ProgressBar::on_step_end(FitProgress& progress) {
  ++steps_;
  examples_ += progress.examples;
  if (steps_ > 1 && seconds_since(shown_) < (is_terminal_ ? 0.1 : 10)) return;
  shown_ = steady_seconds();
  constexpr size_t width = 10;
  const double elapsed = seconds_since(began_);
  const auto left = static_cast<double>(progress.total_steps - progress.step);
  const double done = 1 - (left / static_cast<double>(progress.total_steps));
  const std::string line = fmt::format(
      "[{:<{}}] {}, {:.0f} examples/s, {} left{}",
      std::string(static_cast<size_t>(done * width), '='), width, position_text(progress),
      static_cast<double>(examples_) / elapsed,
      clock_text(left * elapsed / static_cast<double>(steps_)), scores_text(progress.epoch_scores));
  // A line that wrapped could not be redrawn, so wrapping is off while it is written.
  *stream_ << (is_terminal_ ? "\r\033[?7l" + line + "\033[K\033[?7h" : line + "\n") << std::flush;
  is_drawn_ = is_terminal_;
}

void ProgressBar::on_scores(FitProgress& progress) {
  erase();
  *stream_ << position_text(progress) + scores_text(progress.epoch_scores) + "\n" << std::flush;
}

void ProgressBar::erase() {
  if (std::exchange(is_drawn_, false)) *stream_ << "\r\033[K" << std::flush;
}

ExamplesPerSecond::ExamplesPerSecond(std::shared_ptr<ScalarWriter> writer)
    : writer_(std::move(writer)) {}

void ExamplesPerSecond::on_begin(FitProgress& /*progress*/) {
  began_ = previous_ = steady_seconds();
  examples_ = 0;
}

void ExamplesPerSecond::on_step_end(FitProgress& progress) {
  examples_ += progress.examples;
  const double latest = seconds_since(std::exchange(previous_, steady_seconds()));
  writer_->scalar("average_examples_per_sec",
                  static_cast<double>(examples_) / seconds_since(began_), progress.step);
  writer_->scalar("current_examples_per_sec", static_cast<double>(progress.examples) / latest,
                  progress.step);
}

LogMetrics::LogMetrics(std::shared_ptr<ScalarWriter> writer) : writer_(std::move(writer)) {}

void LogMetrics::on_step_end(FitProgress& progress) {
  for (const auto& [name, value] : progress.step_scores)
    writer_->scalar("train_" + name, value, progress.step);
}

void LogMetrics::on_scores(FitProgress& progress) {
  for (const auto& [name, value] : progress.epoch_scores) {
    const bool is_held_out = name.starts_with(validation_prefix);
    writer_->scalar(is_held_out ? name.substr(validation_prefix.size()) : "train_" + name, value,
                    progress.step);
  }
}

LogToTensorBoard::LogToTensorBoard(std::shared_ptr<TensorBoardWriter> writer)
    : writer_(std::move(writer)) {}

void LogToTensorBoard::on_step_end(FitProgress& progress) {
  Scores scalars = progress.step_scores;
  scalars["learning_rate"] = progress.optimizer.learning_rate().value().item<double>();
  if (progress.scaler != nullptr) scalars["loss_scale"] = progress.scaler->current_scale();
  for (const auto& [name, value] : scalars) writer_->scalar(name, value, progress.step);
}

void LogToTensorBoard::on_scores(FitProgress& progress) {
  for (const auto& [name, value] : progress.epoch_scores)
    writer_->scalar(name.starts_with(validation_prefix) ? name : "epoch_" + name, value,
                    progress.step);
}

}  // namespace tandem
