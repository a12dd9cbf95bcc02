#include "tandem/bench/commands/fit.h"

#include <unistd.h>

#include <cmath>
#include <iostream>
#include <numeric>
#include <system_error>

#include "tandem/bench/study/internal/runnable.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/support/rows.h"
#include "tandem/bench/support/stop_signals.h"
#include "tandem/bench/support/terminal.h"
#include "tandem/bench/workloads/models.h"
#include "tandem/models/io/darknet.h"
#include "tandem/models/recipes/internal/onnx_files.h"
#include "tandem/models/recipes/internal/run.h"
#include "tandem/models/train/reporting.h"
#include "tandem/runtime/internal/format.h"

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

// A shared flag that was not typed stays empty, so that a checkpoint can give its value.
Recipe recipe_of(const FitCommandOptions& options, const Session& session) {
  const Execution& execution = session.execution;
  Recipe recipe = options.recipe;
  if (session.given.contains("--seed")) recipe.seed = execution.seed;
  if (session.given.contains("--dtype")) recipe.dtype = float_dtype(execution.dtype);
  if (session.given.contains("--weights-dtype"))
    recipe.weights_dtype = float_dtype(execution.weights_dtype);
  if (options.reduce_dtype != "f32") recipe.reduce_dtype = float_dtype(options.reduce_dtype);
  recipe.channels_last = execution.is_nhwc();
  recipe.on_note = print_note;
  recipe.interrupt = &StopOnSignals::is_asked();
  recipe.communicator = session.communicator;
  return recipe;
}

Session as_trained(Session session, const Recipe& recipe) {
  Execution& execution = session.execution;
  execution.seed = recipe.seed.value_or(0);
  execution.dtype = to_string(recipe.dtype.value_or(f32));
  execution.weights_dtype = to_string(recipe.weights_dtype.value_or(f32));
  execution.data_format = recipe.channels_last ? "nhwc" : "nchw";
  return session;
}

// The test split's figures take the place of the validation split's.
void add_precision(Json& row, const TrainedModel& trained) {
  const std::vector<std::string>& names = trained.description.class_names;
  for (const bool is_test : {false, true}) {
    const auto& precision = is_test ? trained.test_precision : trained.validation_precision;
    if (!precision || !precision->mean) continue;
    if (!is_test) row["val_map50"] = *precision->mean;
    row.update({{"map50", *precision->mean},
                {"map50_split", is_test ? "test" : "validation"},
                {"per_class", Json::array()}});
    for (size_t label = 0; label < names.size(); ++label) {
      const auto& [objects, detections, average] = precision->classes[label];
      row["per_class"].push_back({{"class", label},
                                  {"label", names[label]},
                                  {"objects", objects},
                                  {"detections", detections},
                                  {"ap50", average ? Json(*average) : Json()}});
    }
  }
}

Json row_of(const TrainedModel& trained, const Session& session) {
  const Recipe& recipe = trained.recipe;
  const FitResult& result = trained.result;
  const double training_s = std::accumulate(result.epoch_s.begin(), result.epoch_s.end(), 0.0);
  const auto per_second = [&](double amount) { return training_s > 0 ? amount / training_s : 0; };
  Json row = settings_row(trained.description.model, recipe.mode, as_trained(session, recipe),
                          recipe.weights);
  row.update({{"task", "train"},
              {"data", recipe.data},
              {"batch", recipe.batch.value_or(1)},
              {"optimizer", recipe.optimizer},
              {"learning_rate", recipe.learning_rate.value_or(0)},
              {"ranks", session.ranks()},
              {"reduce_dtype", to_string(recipe.reduce_dtype.value_or(f32))},
              {"bytes_sent", result.bytes_sent},
              {"first_step", result.first_step},
              {"steps", result.steps},
              {"interrupted", result.was_interrupted},
              {"wall_s", result.wall_s},
              {"epoch_s", result.epoch_s},
              {"items_per_s", per_second(static_cast<double>(result.examples))},
              {"data_wait_s", result.data_wait_s},
              {"data_wait_fraction", per_second(result.data_wait_s)}});
  if (const auto& settings = trained.description.settings; settings.contains("height"))
    row["image_size"] = settings.at("height") + "x" + settings.at("width");
  for (const auto& [name, value] : result.validation)
    row[name == "loss" ? "val_loss" : name] = value;
  if (trained.scaler) {
    row.update({{"loss_scale", trained.scaler->current_scale()},
                {"skipped_steps", trained.scaler->skipped_steps()}});
  }
  row["step_losses"] = result.step_losses;
  add_precision(row, trained);
  return row;
}

Json train_in(Mode mode, detail::TrainingPlan plan, const Session& session) {
  require_mode(mode);
  Recipe& recipe = plan.recipe;
  recipe.mode = mode;
  if (!recipe.log_dir.empty() && session.execution.modes.size() > 1)
    recipe.log_dir = std::filesystem::path(recipe.log_dir) / to_string(mode);
  recipe.callbacks.push_back(std::make_shared<ProgressBar>(std::cerr, isatty(STDERR_FILENO) != 0));
  std::string checkpoint = recipe.checkpoint;
  if (checkpoint.empty())
    recipe.callbacks.push_back(
        std::make_shared<SaveIfInterrupted>(plan.problem.description, checkpoint));

  detail::TrainingRun run(plan);
  {
    const StopOnSignals signals;
    run.fit();
  }
  const TrainedModel trained = run.finish();
  if (trained.result.was_interrupted)
    note("stopped after step {}; to go on, add --checkpoint {} --resume", trained.result.steps,
         checkpoint);
  Json row = row_of(trained, session);
  row["checkpoint"] = checkpoint;
  return row;
}

void check_flags(const Recipe& recipe, const Session& session) {
  if (session.execution.modes.size() > 1 && (!recipe.checkpoint.empty() || recipe.resume))
    throw UsageError("a checkpoint holds one run; give one --mode");
  if (is_darknet_file(recipe.checkpoint))
    throw UsageError(
        "a checkpoint is a safetensors file; `bench export` makes a Darknet one from it");
  if (recipe.model != "gpt-tiny" && !detail::is_model_file(recipe.model))
    require_model(recipe.model);
  if (recipe.check_nans) warn("--check-nans runs op by op in every mode, so times mean little");
  if (session.given.contains("--reduce-dtype") && session.ranks() == 1)
    warn("--reduce-dtype changes nothing with one rank; start several with mpiexec -n");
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

Files files_of(const FitCommandOptions& options, const Session& session) {
  const Recipe& recipe = options.recipe;
  const std::string& checkpoint =
      recipe.checkpoint.empty() ? recipe.resume_from : recipe.checkpoint;
  const std::string& resumed = recipe.resume_from.empty() ? checkpoint : recipe.resume_from;
  Files files{.outputs = {{"--checkpoint", checkpoint}},
              .overwrites = options.overwrites,
              .resumes = recipe.resume,
              .continues_checkpoint =
                  recipe.resume && (resumed == checkpoint || is_same_file(resumed, checkpoint)),
              .data = recipe.data};
  files.add_model(recipe.model, recipe.weights, recipe.labels);
  if (recipe.data != "synthetic") files.inputs.push_back({"--data", recipe.data});
  if (recipe.resume) files.suspects.push_back(resumed);
  if (recipe.log_dir.empty()) return files;
  const std::filesystem::path folder = recipe.log_dir;
  const std::vector<Mode>& modes = session.execution.modes;
  for (const char* log : {"metric.log", "benchmark_run.log"}) {
    files.outputs.push_back({"--log-dir", folder / log});
    for (const Mode mode : std::set(modes.begin(), modes.end()))
      files.outputs.push_back({"--log-dir", folder / to_string(mode) / log});
  }
  return files;
}

void fit_command(const FitCommandOptions& options, const Session& session) {
  check_flags(options.recipe, session);
  const detail::TrainingPlan plan = detail::plan_training(recipe_of(options, session));
  Json rows = Json::array();
  const auto has_stopped = [&] { return !rows.empty() && rows.back()["interrupted"] == true; };
  for (const Mode mode : session.execution.modes_or({Mode::graph})) {
    if (!has_stopped()) rows.push_back(train_in(mode, plan, session));
  }
  try {
    print_results(session, rows, table_of(rows));
  } catch (const std::system_error&) {
    if (!has_stopped()) throw;  // What stopped the run may have ended its reader too.
  }
  if (has_stopped()) throw Exit(StopOnSignals::exit_status());
}

}  // namespace tandem::bench
