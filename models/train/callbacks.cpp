#include "tandem/models/train/callbacks.h"

#include <cmath>

#include "tandem/models/io/internal/file.h"
#include "tandem/runtime/internal/clock.h"

namespace tandem {

SaveCheckpoints::SaveCheckpoints(std::filesystem::path path, CheckpointOptions options)
    : path_(std::move(path)), options_(std::move(options)) {}

void SaveCheckpoints::on_begin(FitProgress& /*progress*/) {
  const detail::OutputFile can_be_written(path_);
  saved_at_ = detail::steady_seconds();
}

void SaveCheckpoints::on_step_end(FitProgress& progress) {
  const double unsaved = detail::steady_seconds() - saved_at_;
  const bool validation_follows =
      progress.step % progress.steps_per_epoch == 0 || progress.step == progress.total_steps;
  if (validation_follows || unsaved >= options_.every_seconds ||
      (options_.every_steps > 0 && progress.step % options_.every_steps == 0))
    save(progress);
}

void SaveCheckpoints::save(FitProgress& progress) {
  progress.checkpoints[path_] = options_.description;
  saved_at_ = detail::steady_seconds();
}

using detail::PlateauCallback;

PlateauCallback::PlateauCallback(std::string name, PlateauOptions options)
    : name_(std::move(name)),
      options_(std::move(options)),
      best_(tensor(options_.higher_is_better ? -HUGE_VAL : HUGE_VAL), false),
      waited_(tensor(int64_t{0})) {
  if (options_.patience < 1)
    fail("{}: the patience is {}; use 1 or more", name_, options_.patience);
}

std::vector<nn::NamedVariable> PlateauCallback::state() const {
  const std::string prefix = name_ + "/" + options_.score;
  return {{prefix + "/best", best_}, {prefix + "/waited", waited_}};
}

void PlateauCallback::note(const FitProgress& progress) const {
  const auto found = progress.epoch_scores.find(options_.score);
  if (found == progress.epoch_scores.end()) {
    fail("{}: there is no score '{}'; give fit validation data or that metric, or watch 'loss'",
         name_, options_.score);
  }
  const double change = found->second - best_.value().item<double>();
  if ((options_.higher_is_better ? change : -change) > options_.min_delta) {
    best_.assign(tensor(found->second));
    start_waiting_again();
  } else {
    waited_.assign(tensor(waited_.value().item<int64_t>() + 1));
  }
}

bool PlateauCallback::is_out_of_patience() const {
  return waited_.value().item<int64_t>() >= options_.patience;
}

void PlateauCallback::start_waiting_again() const { waited_.assign(tensor(int64_t{0})); }

EarlyStopping::EarlyStopping(const PlateauOptions& options)
    : PlateauCallback("early_stopping", options) {}

void EarlyStopping::on_begin(FitProgress& progress) {
  progress.should_stop = progress.should_stop || is_out_of_patience();
}

void EarlyStopping::on_epoch_end(FitProgress& progress) {
  note(progress);
  on_begin(progress);
}

ReduceLROnPlateau::ReduceLROnPlateau(const PlateauOptions& options, double factor)
    : PlateauCallback("reduce_rate", options), factor_(factor) {}

void ReduceLROnPlateau::on_epoch_end(FitProgress& progress) {
  note(progress);
  if (!is_out_of_patience()) return;
  const nn::Optimizer& optimizer = progress.optimizer;
  optimizer.set_learning_rate(optimizer.learning_rate().value().item<double>() * factor_);
  start_waiting_again();
}

}  // namespace tandem
