#include "tandem/bench/training/recipe.h"

#include <sstream>

#include "tandem/bench/command_line.h"
#include "tandem/bench/numbers.h"
#include "tandem/bench/workloads/onnx.h"
#include "tandem/models/train/schedules.h"
#include "tandem/models/zoo/catalog.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::bench {
namespace {

constexpr int64_t default_epochs = 3;

// Calls `visit(flag, value)` for each flag that changes what is learned.
void for_each_remembered(Flags& flags, const auto& visit) {
  visit("seed", flags.seed);
  visit("batch", flags.batch);
  visit("dtype", flags.dtype);
  visit("weights-dtype", flags.weights_dtype);
  FitFlags& fit = flags.fit;
  visit("epochs", fit.epochs);
  visit("steps", fit.steps);
  visit("optimizer", fit.optimizer);
  visit("lr", fit.learning_rate);
  visit("head-lr", fit.head_learning_rate);
  visit("schedule", fit.schedule);
  visit("warmup-steps", fit.warmup_steps);
  visit("momentum", fit.momentum);
  visit("weight-decay", fit.weight_decay);
  visit("clip-norm", fit.clip_norm);
  visit("accumulate", fit.accumulate);
  visit("loss", fit.loss);
  visit("loss-scale", fit.loss_scale);
  visit("freeze", fit.freeze);
  visit("augment", fit.augment);
  visit("patience", fit.patience);
  visit("samples", fit.samples);
  visit("validation-split", fit.validation_split);
}

bool parse(const std::string& text, std::string& value) {
  value = text;
  return true;
}

template <class T>
bool parse(const std::string& text, T& value) {
  const std::optional<T> number = parse_number<T>(text);
  value = number.value_or(value);
  return number.has_value();
}

template <class T>
bool parse(const std::string& text, std::optional<T>& value) {
  return parse(text, value.emplace());
}

template <class T>
std::string text_of(const T& value) {
  return fmt::format("{}", value);
}

template <class T>
std::string text_of(const std::optional<T>& value) {
  return value ? text_of(*value) : "";
}

void recall(Flags& flags, const std::string& path) {
  auto stored = read_description(path).value_or(ModelDescription()).settings;
  // A new end replaces the old one, but a decaying schedule keeps the epochs that shape it.
  if (flags.fit.epochs) stored.erase("recipe.steps");
  if (flags.fit.steps && stored["recipe.schedule"] == "constant") stored.erase("recipe.epochs");
  for_each_remembered(flags, [&](const std::string& name, auto& value) {
    const auto found = stored.find("recipe." + name);
    if (found == stored.end() || found->second.empty()) return;
    if (!flags.given.contains("--" + name)) {
      if (!is_valid_fit_flag("--" + name, found->second) || !parse(found->second, value))
        fail("{}: its setting {} is damaged: '{}'", path, found->first, found->second);
    } else if (text_of(value) != found->second && name != "steps") {
      if (name == "seed")
        fail("{}: was trained with --seed {}; leave --seed out to resume it", path, found->second);
      warn(fmt::format("--{} was {} in {}, and is now {}", name, found->second, path,
                       text_of(value)));
    }
  });
}

std::optional<nn::LossScaler> make_scaler(const std::string& setting) {
  if (setting == "none") return std::nullopt;
  if (setting == "dynamic") return nn::LossScaler();
  constexpr std::string_view prefix = "dynamic:";
  nn::LossScalerOptions options{.is_dynamic = setting.starts_with(prefix)};
  options.scale =
      parse_number<double>(setting.substr(options.is_dynamic ? prefix.size() : 0)).value_or(0);
  return nn::LossScaler(options);
}

}  // namespace

std::vector<std::string> items_of(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

Flags complete_recipe(Flags flags) {
  FitFlags& fit = flags.fit;
  if (fit.resume && fit.resume->empty()) {
    if (fit.checkpoint.empty()) throw UsageError("--resume needs --checkpoint FILE");
    fit.resume = fit.checkpoint;
    // So that one command serves a job that may be killed before its first checkpoint.
    if (!std::filesystem::exists(fit.checkpoint)) {
      warn(
          fmt::format("there is no {} yet, so training starts from the beginning", fit.checkpoint));
      fit.resume.reset();
    }
  }
  if (fit.resume) {
    if (fit.checkpoint.empty()) fit.checkpoint = *fit.resume;
    recall(flags, *fit.resume);
  }

  const zoo::ModelInfo* info = zoo::find_model(flags.workload);
  const bool detects = info != nullptr && !info->is_classifier();
  if (!flags.batch)
    flags.batch = detects ? 8 : info != nullptr && info->size.channels == 1 ? 128 : 32;
  if (detects && fit.augment.empty()) fit.augment = "flip,scale,shift,color";
  if (detects && fit.schedule.empty() && (fit.epochs || !fit.steps)) fit.schedule = "cosine";
  if (!detects && !fit.epochs && !fit.steps) fit.epochs = default_epochs;
  // A constant rate lets a run of some steps be extended, and be the same as a longer one.
  if (fit.schedule.empty()) fit.schedule = fit.epochs ? "linear" : "constant";
  if (fit.loss_scale.empty()) fit.loss_scale = flags.dtype == "f16" ? "dynamic" : "none";
  if (!fit.learning_rate) {
    const bool fine_tunes = (!flags.weights.empty() && !detects) || is_model_file(flags.workload);
    fit.learning_rate = (fit.optimizer == "sgd" ? 1e-2 : 1e-3) / (fine_tunes ? 10 : 1);
  }
  if (fit.momentum != 0 && fit.optimizer != "sgd")
    throw UsageError("--momentum is for --optimizer sgd");
  return flags;
}

// A few steps on a few pictures would spoil batch norm's statistics, and barely move a head of
// zeros.
void adapt_to_new_head(Flags& flags) {
  FitFlags& fit = flags.fit;
  if (fit.freeze.empty()) fit.freeze = "norms";
  if (!fit.head_learning_rate && !flags.given.contains("--lr"))
    fit.head_learning_rate = 100 * fit.learning_rate.value_or(0);
}

void adapt_to_detection(Flags& flags, const Dataset& data) {
  constexpr int64_t usual_images = 20'000;
  constexpr int64_t fewest_epochs = 20;
  constexpr int64_t most_epochs = 300;
  constexpr int64_t usual_warmup = 100;
  flags.data_format = "nhwc";  // As its samples lie in memory.
  FitFlags& fit = flags.fit;
  if (!fit.epochs && !fit.steps)
    fit.epochs = std::clamp(ceil_div(usual_images, data.size()), fewest_epochs, most_epochs);
  if (!fit.epochs || fit.resume || flags.given.contains("--warmup-steps")) return;
  fit.warmup_steps =
      std::min(usual_warmup,
               total_steps(data, {.batch = flags.batch.value_or(1), .epochs = fit.epochs}) / 10);
}

std::map<std::string, std::string> recipe_settings(Flags flags) {
  std::map<std::string, std::string> settings;
  for_each_remembered(flags, [&](const std::string& name, const auto& value) {
    if (!text_of(value).empty()) settings["recipe." + name] = text_of(value);
  });
  return settings;
}

void freeze(const nn::AnyModule& model, const Flags& flags) {
  const zoo::ModelInfo* info = zoo::find_model(flags.workload);
  for (const std::string& part : items_of(flags.fit.freeze)) {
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
  if (model.trainable_parameters().empty()) throw UsageError("--freeze leaves nothing to train");
}

std::unique_ptr<nn::Optimizer> make_optimizer(const nn::AnyModule& model, const Flags& flags) {
  const FitFlags& fit = flags.fit;
  const double rate = fit.learning_rate.value_or(0);
  nn::ParameterGroups parameters = model.trainable_parameters();
  if (fit.head_learning_rate) {
    const zoo::ModelInfo* info = zoo::find_model(flags.workload);
    if (info == nullptr || !info->is_classifier() || rate == 0)
      throw UsageError("--head-lr needs a zoo classifier, and an --lr above 0");
    for (const auto& [name, variable] : model.state()) {
      if (nn::is_within(name, info->head))
        parameters.add({variable}, {.learning_rate_factor = *fit.head_learning_rate / rate});
    }
  }
  if (fit.optimizer == "adamw") {
    nn::AdamWOptions options;
    options.weight_decay = fit.weight_decay.value_or(options.weight_decay);
    return std::make_unique<nn::AdamW>(std::move(parameters), rate, options);
  }
  const double decay = fit.weight_decay.value_or(0);
  if (fit.optimizer == "sgd")
    return std::make_unique<nn::SGD>(std::move(parameters), rate,
                                     nn::SGDOptions{fit.momentum, decay});
  return std::make_unique<nn::Adam>(std::move(parameters), rate,
                                    nn::AdamOptions{.weight_decay = decay});
}

FitOptions fit_options(const Dataset& data, const Flags& flags) {
  const FitFlags& fit = flags.fit;
  FitOptions options{.batch = flags.batch.value_or(1),
                     .epochs = fit.epochs,
                     .steps = fit.epochs ? std::nullopt : fit.steps,
                     .seed = flags.seed,
                     .workers = fit.workers,
                     .accumulate = fit.accumulate,
                     .clip_norm = fit.clip_norm,
                     .autocast = flags.autocast(),
                     .scaler = make_scaler(fit.loss_scale),
                     .resume = fit.resume.value_or(""),
                     .communicator = flags.communicator};
  if (fit.reduce_dtype != "f32") options.reduce_dtype = float_dtype(fit.reduce_dtype);
  // Beside --epochs, --steps cuts the schedule short without changing it.
  const int64_t horizon = fit.schedule == "constant" ? INT64_MAX : total_steps(data, options);
  options.steps = fit.steps;
  if (fit.steps && !flags.given.contains("--epochs") && total_steps(data, options) < *fit.steps)
    warn(fmt::format("the checkpoint's --epochs end at step {}; raise them to go further",
                     total_steps(data, options)));
  options.callbacks.push_back(std::make_shared<LearningRateScheduler>(
      (fit.schedule == "cosine" ? cosine_decay : linear_decay)(fit.learning_rate.value_or(0),
                                                               horizon, fit.warmup_steps)));
  return options;
}

}  // namespace tandem::bench
