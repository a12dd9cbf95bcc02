#include "tandem/models/recipes/internal/settings.h"

#include <sstream>

#include "tandem/models/io/internal/numbers.h"
#include "tandem/models/recipes/internal/onnx_files.h"
#include "tandem/models/zoo/catalog.h"
#include "tandem/models/zoo/internal/limits.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {
namespace {

constexpr int64_t default_epochs = 3;
constexpr int64_t default_samples = 1024;
constexpr std::string_view dynamic_prefix = "dynamic:";

// What the text of an option's value must be.
struct Rule {
  std::string words;
  std::function<bool(const std::string&)> allows;
};

Rule within(double least, double most) {
  return {fmt::format("{} to {}", least, most), [=](const std::string& text) {
            const std::optional<double> number = parse_number<double>(text);
            return number && *number >= least && *number <= most;
          }};
}

Rule one_of(const std::string& choices) {
  return {"one of " + choices, [choices](const std::string& text) {
            return std::ranges::count(items_of(choices), text) != 0;
          }};
}

Rule some_of(const std::string& choices) {
  return {"some of " + choices, [choices](const std::string& list) {
            return std::ranges::all_of(items_of(list), one_of(choices).allows);
          }};
}

// Each of these gives the empty text for an option that is not set.
std::string text_of(const std::string& value) { return value; }

template <class T>
std::string text_of(const std::optional<T>& value) {
  return value ? fmt::format("{}", *value) : "";
}

void parse(const std::string& text, std::string& value) { value = text; }

void parse(const std::string& text, std::optional<DType>& value) {
  for (const DType dtype : all_dtypes) {
    if (to_string(dtype) == text) value = dtype;
  }
}

template <class T>
void parse(const std::string& text, std::optional<T>& value) {
  value = parse_number<T>(text);
}

// An option of one Recipe, as text.
class Setting {
 public:
  template <class T>
  Setting(const char* name, const std::string& stored_name, T& value, Rule rule)
      : name(name),
        key("recipe." + stored_name),
        rule(std::move(rule)),
        text([&value] { return text_of(value); }),
        set([&value](const std::string& given) { parse(given, value); }) {}

  std::string name;
  std::string key;  // In a checkpoint.
  Rule rule;
  std::function<std::string()> text;
  std::function<void(const std::string&)> set;
};

// The options that change what is learned.
std::vector<Setting> settings_of(Recipe& recipe) {
  const Rule anything{"", [](const std::string&) { return true; }};
  const Rule floats = one_of("f32,bf16,f16");
  const Rule count = within(0, 0x1p31);
  const Rule positive_count = within(1, 0x1p31);
  const Rule amount = within(0, 1e38);
  const Rule fraction = within(0, 1);
  const Rule scale{"none, dynamic, NUMBER or dynamic:NUMBER, with a number of 2^-64 to 2^64",
                   is_loss_scale};
  return {{"seed", "seed", recipe.seed, anything},
          {"batch", "batch", recipe.batch, within(1, 0x1p32)},
          {"dtype", "dtype", recipe.dtype, floats},
          {"weights_dtype", "weights-dtype", recipe.weights_dtype, floats},
          {"epochs", "epochs", recipe.epochs, count},
          {"steps", "steps", recipe.steps, count},
          {"optimizer", "optimizer", recipe.optimizer, one_of("sgd,adam,adamw")},
          {"learning_rate", "lr", recipe.learning_rate, amount},
          {"head_learning_rate", "head-lr", recipe.head_learning_rate, amount},
          {"schedule", "schedule", recipe.schedule, one_of("constant,linear,cosine")},
          {"warmup_steps", "warmup-steps", recipe.warmup_steps, count},
          {"momentum", "momentum", recipe.momentum, fraction},
          {"weight_decay", "weight-decay", recipe.weight_decay, amount},
          {"clip_norm", "clip-norm", recipe.clip_norm, amount},
          {"accumulate", "accumulate", recipe.accumulate, positive_count},
          {"loss", "loss", recipe.loss, one_of("standard,published")},
          {"loss_scale", "loss-scale", recipe.loss_scale, scale},
          {"freeze", "freeze", recipe.freeze, anything},
          {"augment", "augment", recipe.augment, some_of("flip,vflip,scale,shift,color,none")},
          {"patience", "patience", recipe.patience, positive_count},
          {"samples", "samples", recipe.samples, within(1, 0x1p24)},
          {"validation_split", "validation-split", recipe.validation_split, fraction}};
}

void check_ranges(Recipe& recipe) {
  const auto check = [](const std::string& name, const std::string& text, const Rule& rule) {
    if (!text.empty() && !rule.allows(text))
      fail<RecipeError>("Recipe::{} is {}, but must be {}", name, text, rule.words);
  };
  for (const Setting& setting : settings_of(recipe))
    check(setting.name, setting.text(), setting.rule);
  check("classes", text_of(recipe.classes), within(1, zoo::max_classes));
  if (!recipe.image_size) return;
  for (const int64_t side : {recipe.image_size->height, recipe.image_size->width})
    check("image_size", std::to_string(side), within(1, zoo::max_image_side));
}

void recall(Recipe& recipe) {
  const std::string& path = recipe.resume_from;
  auto stored = read_description(path).value_or(ModelDescription()).settings;
  // A new end replaces the old one, but a decaying schedule keeps the epochs that shape it.
  if (recipe.epochs) stored.erase("recipe.steps");
  if (recipe.steps && stored["recipe.schedule"] == "constant") stored.erase("recipe.epochs");
  for (const Setting& setting : settings_of(recipe)) {
    const std::string& before = stored[setting.key];
    const std::string now = setting.text();
    if (before.empty() || before == now) continue;
    if (now.empty()) {
      if (setting.rule.allows(before)) setting.set(before);
      if (setting.text().empty())
        fail("{}: its setting {} is damaged: '{}'", path, setting.key, before);
    } else if (setting.name == "seed") {
      fail("{}: was trained with Recipe::seed {}; leave Recipe::seed out to resume it", path,
           before);
    } else if (setting.name != "steps") {
      warn(fmt::format("Recipe::{} was {} in {}, and is now {}", setting.name, before, path, now));
    }
  }
}

void find_checkpoint(Recipe& recipe) {
  if (recipe.checkpoint.empty()) recipe.checkpoint = recipe.resume_from;
  if (recipe.checkpoint.empty() && (recipe.resume || recipe.checkpoint_every != 0))
    fail<RecipeError>("Recipe::{} needs Recipe::checkpoint",
                      recipe.resume ? "resume" : "checkpoint_every");
  if (!recipe.resume || !recipe.resume_from.empty()) return;
  // So that one recipe serves a job that may be killed before its first checkpoint.
  if (std::filesystem::exists(recipe.checkpoint)) {
    recipe.resume_from = recipe.checkpoint;
  } else {
    warn(fmt::format("there is no {} yet, so training starts from the beginning",
                     recipe.checkpoint));
  }
}

void fill_in_defaults(Recipe& recipe) {
  recipe.seed = recipe.seed.value_or(0);
  recipe.dtype = recipe.dtype.value_or(f32);
  recipe.weights_dtype = recipe.weights_dtype.value_or(f32);
  recipe.warmup_steps = recipe.warmup_steps.value_or(0);
  recipe.momentum = recipe.momentum.value_or(0);
  recipe.accumulate = recipe.accumulate.value_or(1);
  recipe.samples = recipe.samples.value_or(default_samples);
  if (recipe.optimizer.empty()) recipe.optimizer = "adam";
  if (recipe.loss_scale.empty()) recipe.loss_scale = recipe.dtype == f16 ? "dynamic" : "none";

  const zoo::ModelInfo* info = zoo::find_model(recipe.model);
  const bool detects = info != nullptr && !info->is_classifier();
  if (!recipe.batch)
    recipe.batch = detects ? 8 : info != nullptr && info->size.channels == 1 ? 128 : 32;
  if (detects && recipe.augment.empty()) recipe.augment = "flip,scale,shift,color";
  if (detects && recipe.schedule.empty() && (recipe.epochs || !recipe.steps))
    recipe.schedule = "cosine";
  if (!detects && !recipe.epochs && !recipe.steps) recipe.epochs = default_epochs;
  // A constant rate lets a run of some steps be extended, and be the same as a longer one.
  if (recipe.schedule.empty()) recipe.schedule = recipe.epochs ? "linear" : "constant";
  if (!recipe.learning_rate) {
    const bool fine_tunes = (!recipe.weights.empty() && !detects) || is_model_file(recipe.model);
    recipe.learning_rate = (recipe.optimizer == "sgd" ? 1e-2 : 1e-3) / (fine_tunes ? 10 : 1);
  }
}

// 0 if the text gives none.
double scale_in(std::string_view loss_scale) {
  if (loss_scale.starts_with(dynamic_prefix)) loss_scale.remove_prefix(dynamic_prefix.size());
  return parse_number<double>(loss_scale).value_or(0);
}

}  // namespace

std::vector<std::string> items_of(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

bool is_loss_scale(const std::string& text) {
  const double scale = scale_in(text);
  return text == "none" || text == "dynamic" || (scale >= 0x1p-64 && scale <= 0x1p64);
}

std::optional<nn::LossScaler> make_scaler(const std::string& loss_scale) {
  if (loss_scale == "none") return std::nullopt;
  if (loss_scale == "dynamic") return nn::LossScaler();
  return nn::LossScaler(
      {.scale = scale_in(loss_scale), .is_dynamic = loss_scale.starts_with(dynamic_prefix)});
}

Recipe completed(Recipe recipe) {
  check_ranges(recipe);
  if (!recipe.dtype && recipe.weights_dtype != f32) recipe.dtype = recipe.weights_dtype;
  find_checkpoint(recipe);
  if (!recipe.resume_from.empty()) recall(recipe);
  fill_in_defaults(recipe);
  if (recipe.momentum != 0 && recipe.optimizer != "sgd")
    throw RecipeError("Recipe::momentum is for Recipe::optimizer sgd");
  if (recipe.clip_norm == 0) throw RecipeError("Recipe::clip_norm is 0; use more, or leave it out");
  return recipe;
}

std::map<std::string, std::string> remembered_settings(Recipe recipe) {
  std::map<std::string, std::string> settings;
  for (const Setting& setting : settings_of(recipe)) {
    if (!setting.text().empty()) settings[setting.key] = setting.text();
  }
  return settings;
}

std::optional<DType> autocast_of(DType dtype, DType weights_dtype) {
  if (dtype == f32 && weights_dtype == f32) return std::nullopt;
  return dtype;
}

}  // namespace tandem::detail
