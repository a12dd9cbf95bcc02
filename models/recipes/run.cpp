#include "tandem/models/recipes/internal/run.h"

#include "tandem/models/io/darknet.h"
#include "tandem/models/train/callbacks.h"
#include "tandem/models/train/reporting.h"
#include "tandem/models/train/schedules.h"
#include "tandem/runtime/autocast.h"
#include "tandem/runtime/internal/rounding.h"
#include "tandem/runtime/profiler.h"
#include "tandem/runtime/settings.h"

namespace tandem {
namespace detail {
namespace {

// A few steps on a few pictures would spoil batch norm's statistics, and barely move a head of
// zeros.
void adapt_to_new_head(Recipe& recipe, const Recipe& asked) {
  if (recipe.freeze.empty()) recipe.freeze = "norms";
  if (!recipe.head_learning_rate && !asked.learning_rate)
    recipe.head_learning_rate = 100 * recipe.learning_rate.value_or(0);
}

void adapt_to_detection(Recipe& recipe, const Recipe& asked, const Dataset& data) {
  constexpr int64_t usual_images = 20'000;
  constexpr int64_t fewest_epochs = 20;
  constexpr int64_t most_epochs = 300;
  constexpr int64_t usual_warmup = 100;
  recipe.channels_last = true;  // As its samples lie in memory.
  if (!recipe.epochs && !recipe.steps)
    recipe.epochs = std::clamp(ceil_div(usual_images, data.size()), fewest_epochs, most_epochs);
  if (!recipe.epochs || !recipe.resume_from.empty() || asked.warmup_steps) return;
  recipe.warmup_steps = std::min(
      usual_warmup,
      total_steps(data, {.batch = recipe.batch.value_or(1), .epochs = recipe.epochs}) / 10);
}

// The step at which the schedule ends. Beside epochs, `steps` cuts it short without changing it.
int64_t scheduled_steps(const Dataset& data, const Recipe& recipe) {
  return total_steps(data, {.batch = recipe.batch.value_or(1),
                            .epochs = recipe.epochs,
                            .steps = recipe.epochs ? std::nullopt : recipe.steps,
                            .accumulate = recipe.accumulate.value_or(1)});
}

void require_same_on_all_ranks(const TrainingPlan& plan) {
  if (ranks_of(plan.recipe) == 1) return;
  const ModelDescription& description = plan.problem.description;
  std::string run = plan.recipe.resume_from.empty() ? "new" : "resumed";
  for (const auto& [name, value] : description.settings) run += fmt::format("\n{}={}", name, value);
  for (const std::string& name : description.class_names) run += fmt::format("\n{}", name);
  if (!plan.recipe.communicator->all_equal(run))
    fail("the ranks differ in their flags, data or checkpoint; give every machine the same files");
}

TrainingPlan plan_with(const Recipe& asked,
                       const std::function<Problem(const Recipe&)>& make_problem) {
  if (is_darknet_file(asked.checkpoint))
    fail<RecipeError>(
        "Recipe::checkpoint is a safetensors file, but {} is named as Darknet's are; choose "
        "another name",
        asked.checkpoint);
  TrainingPlan plan{completed(asked), {}};
  auto& [recipe, problem] = plan;
  {
    const DeviceScope data_on_host(cpu());
    problem = make_problem(recipe);
  }
  const Dataset& data = *problem.data.training;
  if (problem.has_new_head) adapt_to_new_head(recipe, asked);
  if (problem.add_precision) adapt_to_detection(recipe, asked, data);
  if (problem.batch) recipe.batch = problem.batch;
  problem.description.settings.merge(remembered_settings(recipe));
  require_same_on_all_ranks(plan);
  if (recipe.steps && !asked.epochs && scheduled_steps(data, recipe) < *recipe.steps)
    warn(fmt::format("the checkpoint's Recipe::epochs end at step {}; raise them to go further",
                     scheduled_steps(data, recipe)));
  return plan;
}

void freeze(const nn::AnyModule& model, const Recipe& recipe) {
  const zoo::ModelInfo* info = zoo::find_model(recipe.model);
  for (const std::string& part : items_of(recipe.freeze)) {
    if (part == "backbone" && info != nullptr && !info->is_classifier()) {
      model.freeze("darknet");
    } else if (part == "backbone" && info != nullptr) {
      model.freeze();
      model.unfreeze(info->head);
    } else if (part == "norms") {
      for (const auto& [name, variable] : model.state()) {
        if (name.ends_with(".running_mean")) model.freeze(name.substr(0, name.rfind('.')));
      }
    } else if (part != "none") {
      model.freeze(part);
    }
  }
  if (model.trainable_parameters().empty())
    throw RecipeError("Recipe::freeze leaves nothing to train");
}

std::unique_ptr<nn::Optimizer> make_optimizer(const nn::AnyModule& model, const Recipe& recipe) {
  const double rate = recipe.learning_rate.value_or(0);
  nn::ParameterGroups parameters = model.trainable_parameters();
  if (recipe.head_learning_rate) {
    const zoo::ModelInfo* info = zoo::find_model(recipe.model);
    if (info == nullptr || !info->is_classifier() || rate == 0)
      throw RecipeError(
          "Recipe::head_learning_rate needs a zoo classifier, and Recipe::learning_rate above 0");
    for (const auto& [name, variable] : model.state()) {
      if (nn::is_within(name, info->head))
        parameters.add({variable}, {.learning_rate_factor = *recipe.head_learning_rate / rate});
    }
  }
  if (recipe.optimizer == "adamw") {
    nn::AdamWOptions options;
    options.weight_decay = recipe.weight_decay.value_or(options.weight_decay);
    return std::make_unique<nn::AdamW>(std::move(parameters), rate, options);
  }
  const double decay = recipe.weight_decay.value_or(0);
  if (recipe.optimizer == "sgd")
    return std::make_unique<nn::SGD>(std::move(parameters), rate,
                                     nn::SGDOptions{recipe.momentum.value_or(0), decay});
  return std::make_unique<nn::Adam>(std::move(parameters), rate,
                                    nn::AdamOptions{.weight_decay = decay});
}

void add_logs(FitOptions& options, const TrainingPlan& plan) {
  const auto& [recipe, problem] = plan;
  const Dataset& data = *problem.data.training;
  write_run_log(
      recipe.log_dir,
      {problem.description.model,
       recipe.data,
       {{"batch_size", options.batch},
        {"num_train_images", data.size()},
        {"num_eval_images", options.validation != nullptr ? options.validation->size() : 0},
        {"synthetic_data", is_synthetic(recipe)},
        {"train_epochs",
         ceil_div(total_steps(data, options),
                  total_steps(data, {.batch = options.batch, .accumulate = options.accumulate}))},
        {"mode", to_string(options.mode)},
        {"dtype", std::string(to_string(recipe.dtype.value_or(f32)))},
        {"optimizer", recipe.optimizer},
        {"learning_rate", recipe.learning_rate.value_or(0)},
        {"dispatch_delay_s", dispatch_delay()}}});
  const auto metrics = std::make_shared<MetricLogWriter>(recipe.log_dir);
  options.callbacks.insert(
      options.callbacks.end(),
      {std::make_shared<ExamplesPerSecond>(metrics), std::make_shared<LogMetrics>(metrics),
       std::make_shared<LogToTensorBoard>(std::make_shared<TensorBoardWriter>(recipe.log_dir))});
}

void add_callbacks(FitOptions& options, const TrainingPlan& plan) {
  const auto& [recipe, problem] = plan;
  auto& callbacks = options.callbacks;
  const int64_t horizon =
      recipe.schedule == "constant" ? INT64_MAX : scheduled_steps(*problem.data.training, recipe);
  callbacks.push_back(std::make_shared<LearningRateScheduler>(
      (recipe.schedule == "cosine" ? cosine_decay : linear_decay)(
          recipe.learning_rate.value_or(0), horizon, recipe.warmup_steps.value_or(0))));
  callbacks.insert(callbacks.end(), recipe.callbacks.begin(), recipe.callbacks.end());
  if (recipe.patience) {
    callbacks.push_back(std::make_shared<EarlyStopping>(
        PlateauOptions{.score = options.validation != nullptr ? "val_loss" : "loss",
                       .patience = *recipe.patience}));
  }
  if (!recipe.log_dir.empty() && is_first_rank(recipe)) add_logs(options, plan);
  if (!recipe.checkpoint.empty()) {
    callbacks.push_back(std::make_shared<SaveCheckpoints>(
        recipe.checkpoint, CheckpointOptions{problem.description, recipe.checkpoint_every}));
  }
}

FitOptions fit_options(const TrainingPlan& plan) {
  const auto& [recipe, problem] = plan;
  FitOptions options{
      .mode = recipe.mode,
      .batch = recipe.batch.value_or(1),
      .epochs = recipe.epochs,
      .steps = recipe.steps,
      .seed = recipe.seed.value_or(0),
      .workers = recipe.workers,
      .accumulate = recipe.accumulate.value_or(1),
      .clip_norm = recipe.clip_norm,
      .autocast = autocast_of(recipe.dtype.value_or(f32), recipe.weights_dtype.value_or(f32)),
      .scaler = make_scaler(recipe.loss_scale),
      .validation = problem.data.held_out.get(),
      .metrics = recipe.metrics,
      .resume = recipe.resume_from,
      .interrupt = recipe.interrupt,
      .communicator = recipe.communicator,
      .reduce_dtype = recipe.reduce_dtype};
  options.metrics.insert(problem.metrics.begin(), problem.metrics.end());
  // A detector's epochs are many and short.
  if (problem.add_precision && !recipe.patience)
    options.validate_every = std::max<int64_t>(recipe.epochs.value_or(0) / 10, 1);
  add_callbacks(options, plan);
  return options;
}

TrainedModel carry_out(const TrainingPlan& plan) {
  TrainingRun run(plan);
  run.fit();
  return run.finish();
}

}  // namespace

TrainingPlan plan_training(const Recipe& asked) {
  return plan_with(asked, [&](const Recipe& recipe) { return named_problem(recipe, asked); });
}

TrainingRun::TrainingRun(const TrainingPlan& plan)
    : problem_(&plan.problem),
      trained_{plan.problem.make_model(), plan.problem.description, plan.recipe} {
  freeze(trained_.model, plan.recipe);
  optimizer_ = make_optimizer(trained_.model, plan.recipe);
  options_ = fit_options(plan);
  trained_.scaler = options_.scaler;
  if (plan.recipe.check_nans) nan_check_.emplace();
}

void TrainingRun::fit() {
  trained_.result = tandem::fit(trained_.model, *optimizer_, problem_->loss(trained_.model),
                                *problem_->data.training, options_);
}

TrainedModel TrainingRun::finish() {
  if (problem_->add_precision && !trained_.result.was_interrupted &&
      is_first_rank(trained_.recipe)) {
    const Autocast as_in_training(options_.autocast);
    problem_->add_precision(trained_);
  }
  return trained_;
}

}  // namespace detail

TrainedModel train(const Recipe& recipe) {
  return detail::carry_out(detail::plan_training(recipe));
}

TrainedModel train(const nn::AnyModule& model, const ScoreFunction& loss, const DatasetSplit& data,
                   const Recipe& recipe) {
  const std::pair<const char*, bool> for_named_models[] = {
      {"model", !recipe.model.empty()},
      {"data", !recipe.data.empty()},
      {"image_size", recipe.image_size.has_value()},
      {"classes", recipe.classes.has_value()},
      {"samples", recipe.samples.has_value()},
      {"channels_last", recipe.channels_last},
      {"dims", !recipe.dims.empty()},
      {"loss", !recipe.loss.empty()},
      {"anchors", !recipe.anchors.empty()},
      {"labels", !recipe.labels.empty()}};
  for (const auto& [name, is_set] : for_named_models) {
    if (is_set)
      fail<RecipeError>("Recipe::{} has no effect on your own model and data; leave it out", name);
  }
  return detail::carry_out(detail::plan_with(recipe, [&](const Recipe& complete) {
    return detail::own_problem(model, loss, data, complete);
  }));
}

}  // namespace tandem
