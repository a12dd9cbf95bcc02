// Trains a model on a dataset, once in each mode.
#include <unistd.h>

#include <cmath>
#include <iostream>
#include <numeric>
#include <system_error>

#include "tandem/bench/commands.h"
#include "tandem/bench/rows.h"
#include "tandem/bench/study/internal/runnable.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/terminal.h"
#include "tandem/bench/training/problem.h"
#include "tandem/bench/training/recipe.h"
#include "tandem/bench/training/stop_signals.h"
#include "tandem/models/io/darknet.h"
#include "tandem/models/io/internal/json.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/rounding.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

// With no --checkpoint, an interrupted run is saved under a name that is free.
class SaveIfInterrupted final : public Reporter {
 public:
  SaveIfInterrupted(ModelDescription description, std::string& path)
      : description_(std::move(description)), path_(&path) {}

  void on_end(FitProgress& progress) override {
    if (!progress.is_interrupted) return;
    for (int copy = 1; path_->empty() || std::filesystem::exists(*path_); ++copy)
      *path_ = fmt::format("{}-interrupted-{}.safetensors", description_.model, copy);
    progress.checkpoints[*path_] = description_;
  }

 private:
  ModelDescription description_;
  std::string* path_;
};

void add_logs(FitOptions& options, const Problem& problem, const Flags& flags) {
  std::filesystem::path folder = flags.fit.log_dir;
  if (flags.modes.size() > 1) folder /= to_string(options.mode);
  const Dataset& data = *problem.data.training;
  write_run_log(
      folder,
      {problem.description.model,
       flags.fit.data,
       {{"batch_size", options.batch},
        {"num_train_images", data.size()},
        {"num_eval_images", options.validation != nullptr ? options.validation->size() : 0},
        {"synthetic_data", flags.fit.data == "synthetic"},
        {"train_epochs",
         ceil_div(total_steps(data, options),
                  total_steps(data, {.batch = options.batch, .accumulate = options.accumulate}))},
        {"mode", to_string(options.mode)},
        {"dtype", flags.dtype},
        {"optimizer", flags.fit.optimizer},
        {"learning_rate", flags.fit.learning_rate.value_or(0)},
        {"dispatch_delay_s", dispatch_delay()}}});
  const auto metrics = std::make_shared<MetricLogWriter>(folder);
  options.callbacks.insert(
      options.callbacks.end(),
      {std::make_shared<ExamplesPerSecond>(metrics), std::make_shared<LogMetrics>(metrics),
       std::make_shared<LogToTensorBoard>(std::make_shared<TensorBoardWriter>(folder))});
}

Json row_of(const FitResult& result, const FitOptions& options, const Problem& problem,
            const Flags& flags) {
  const double training_s = std::accumulate(result.epoch_s.begin(), result.epoch_s.end(), 0.0);
  const auto per_second = [&](double amount) { return training_s > 0 ? amount / training_s : 0; };
  Json row = settings_row(problem.description.model, options.mode, flags);
  row.update({{"task", "train"},
              {"data", flags.fit.data},
              {"batch", options.batch},
              {"optimizer", flags.fit.optimizer},
              {"learning_rate", flags.fit.learning_rate.value_or(0)},
              {"ranks", flags.ranks()},
              {"reduce_dtype", flags.fit.reduce_dtype},
              {"bytes_sent", result.bytes_sent},
              {"first_step", result.first_step},
              {"steps", result.steps},
              {"interrupted", result.was_interrupted},
              {"wall_s", result.wall_s},
              {"epoch_s", result.epoch_s},
              {"items_per_s", per_second(static_cast<double>(result.examples))},
              {"data_wait_s", result.data_wait_s},
              {"data_wait_fraction", per_second(result.data_wait_s)}});
  if (const auto& settings = problem.description.settings; settings.contains("height"))
    row["image_size"] = settings.at("height") + "x" + settings.at("width");
  for (const auto& [name, value] : result.validation)
    row[name == "loss" ? "val_loss" : name] = value;
  if (options.scaler) {
    row.update({{"loss_scale", options.scaler->current_scale()},
                {"skipped_steps", options.scaler->skipped_steps()}});
  }
  row["step_losses"] = result.step_losses;
  return row;
}

Json train(Mode mode, const Problem& problem, const Flags& flags) {
  require_mode(mode);
  const nn::AnyModule model = problem.make_model();
  freeze(model, flags);
  const auto optimizer = make_optimizer(model, flags);
  FitOptions options = fit_options(*problem.data.training, flags);
  options.mode = mode;
  options.validation = problem.data.held_out.get();
  options.metrics = problem.metrics;
  // A detector's epochs are many and short.
  if (problem.final_scores && !flags.fit.patience)
    options.validate_every = std::max<int64_t>(flags.fit.epochs.value_or(0) / 10, 1);
  options.interrupt = &StopOnSignals::is_asked();
  options.callbacks.push_back(std::make_shared<ProgressBar>(std::cerr, isatty(STDERR_FILENO) != 0));
  if (flags.fit.patience) {
    options.callbacks.push_back(std::make_shared<EarlyStopping>(
        PlateauOptions{.score = options.validation != nullptr ? "val_loss" : "loss",
                       .patience = *flags.fit.patience}));
  }
  if (!flags.fit.log_dir.empty() && flags.is_first_rank()) add_logs(options, problem, flags);
  std::string checkpoint = flags.fit.checkpoint;
  if (checkpoint.empty()) {
    options.callbacks.push_back(
        std::make_shared<SaveIfInterrupted>(problem.description, checkpoint));
  } else {
    options.callbacks.push_back(std::make_shared<SaveCheckpoints>(
        checkpoint, CheckpointOptions{problem.description, flags.fit.checkpoint_every}));
  }

  std::optional<NanCheck> nan_check;
  if (flags.fit.checks_nans) nan_check.emplace();
  const FitResult result = [&] {
    const StopOnSignals signals;
    return fit(model, *optimizer, problem.loss(model), *problem.data.training, options);
  }();
  if (result.was_interrupted) {
    note("stopped after step {}; to go on, add --checkpoint {} --resume", result.steps, checkpoint);
  }
  Json row = row_of(result, options, problem, flags);
  if (problem.final_scores && !result.was_interrupted && flags.is_first_rank())
    row.update(problem.final_scores(model));
  row["checkpoint"] = checkpoint;
  return row;
}

void require_same_run(const Problem& problem, const Flags& flags) {
  const Json run{problem.description.settings, problem.description.class_names,
                 flags.fit.resume.has_value()};
  if (flags.ranks() > 1 && !flags.communicator->all_equal(detail::json_text(run)))
    fail("the ranks differ in their flags, data or checkpoint; give every machine the same files");
}

std::string class_table(const Json& row) {
  Table table({fmt::format("{} split, {} mode", row["map50_split"].get<std::string>(),
                           row["mode"].get<std::string>()),
               ">objects", ">detections", ">AP50"});
  for (const Json& own : row["per_class"]) {
    table.add(
        {own["label"], count_text(own["objects"]), count_text(own["detections"]),
         own["ap50"].is_null() ? "" : fmt::format("{:.1f}%", 100 * own["ap50"].get<double>())});
  }
  return table.text();
}

std::string table_of(const Json& rows) {
  const bool detects = rows[0].contains("map50");
  std::string notes;
  Table table({"model", "mode", "dtype", ">steps", ">last step's loss",
               detects ? ">mAP50" : ">held-out accuracy", ">time", ">examples/s",
               ">waiting for data"});
  for (const Json& row : rows) {
    const auto percent = [&](const char* field) {
      return row.contains(field) ? fmt::format("{:.1f}%", 100 * row[field].get<double>()) : "";
    };
    const Json& losses = row["step_losses"];
    table.add({row["workload"], row["mode"], row["dtype"], count_text(row["steps"]),
               losses.empty() ? "" : fmt::format("{:.4g}", losses.back().get<double>()),
               percent(detects ? "map50" : "accuracy"), seconds_text(row["wall_s"]),
               count_text(std::llround(row["items_per_s"].get<double>())),
               percent("data_wait_fraction")});
    if (row["ranks"] > 1)
      notes += fmt::format("\nIn {} mode, each of {} ranks sent {}, with gradients as {}.\n",
                           row["mode"].get<std::string>(), row["ranks"].get<int>(),
                           bytes_text(row["bytes_sent"]), row["reduce_dtype"].get<std::string>());
    if (row.contains("map50")) notes += "\n" + class_table(row);
  }
  return table.text() + notes;
}

}  // namespace

void fit_command(const Flags& given) {
  if (given.modes.size() > 1 && (!given.fit.checkpoint.empty() || given.fit.resume))
    throw UsageError("a checkpoint holds one run; give one --mode");
  if (given.fit.checkpoint_every != 0 && given.fit.checkpoint.empty() && !given.fit.resume)
    throw UsageError("--checkpoint-every needs --checkpoint FILE");
  if (is_darknet_file(given.fit.checkpoint))
    throw UsageError(
        "a checkpoint is a safetensors file; `bench export` makes a Darknet one from it");
  if (given.fit.checks_nans) warn("--check-nans runs op by op in every mode, so times mean little");
  if (given.given.contains("--reduce-dtype") && given.ranks() == 1)
    warn("--reduce-dtype changes nothing with one rank; start several with mpiexec -n");
  Flags flags = complete_recipe(given);
  Problem problem = [&] {
    const DeviceScope data_on_host(cpu());
    return make_problem(flags);
  }();
  if (problem.has_new_head) adapt_to_new_head(flags);
  if (problem.final_scores) adapt_to_detection(flags, *problem.data.training);
  if (problem.batch) flags.batch = problem.batch;
  problem.description.settings.merge(recipe_settings(flags));
  require_same_run(problem, flags);
  Json rows = Json::array();
  const auto has_stopped = [&] { return !rows.empty() && rows.back()["interrupted"] == true; };
  for (const Mode mode : flags.modes_or({Mode::graph})) {
    if (!has_stopped()) rows.push_back(train(mode, problem, flags));
  }
  try {
    print_results(flags, rows, table_of(rows));
  } catch (const std::system_error&) {
    if (!has_stopped()) throw;  // What stopped the run may have ended its reader too.
  }
  if (has_stopped()) throw Exit(StopOnSignals::exit_status());
}

}  // namespace tandem::bench
