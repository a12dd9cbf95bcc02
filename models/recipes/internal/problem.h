// From a recipe to a model and the data that suits it. Each function takes a completed recipe.
#pragma once

#include "tandem/models/nn/losses.h"
#include "tandem/models/recipes/internal/loading.h"
#include "tandem/models/recipes/internal/settings.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {

struct Problem {
  DatasetSplit data;
  ModelDescription description;
  /// Each call gives the same first weights, in a module of its own.
  std::function<nn::AnyModule()> make_model;
  bool has_new_head = false;
  std::optional<int64_t> batch = std::nullopt;  ///< If the model takes only one size.
  std::function<ScoreFunction(const nn::AnyModule&)> loss = [](const nn::AnyModule&) {
    return ScoreFunction(cross_entropy);
  };
  std::map<std::string, ScoreFunction> metrics{{"accuracy", accuracy}};
  /// Only a detector has it.
  std::function<void(TrainedModel&)> add_precision = nullptr;
};

/// For the model and the data that the recipe names. `asked` is the recipe before it was completed.
Problem named_problem(const Recipe& recipe, const Recipe& asked);
Problem own_problem(const nn::AnyModule& model, const ScoreFunction& loss, DatasetSplit data,
                    const Recipe& recipe);

Problem image_problem(const zoo::ModelInfo& info, const Recipe& recipe);
Problem onnx_problem(const Recipe& recipe, std::optional<int64_t> asked_batch);
Problem detection_problem(const zoo::ModelInfo& info, const Recipe& recipe);

inline bool is_synthetic(const Recipe& recipe) { return recipe.data == "synthetic"; }

/// `recipe.samples` of them, each the same in every epoch.
DatasetPtr synthetic_samples(const Recipe& recipe, std::function<Sample(const Generator&)> draw);

/// Those of the checkpoint to resume, if there is one.
FirstWeights first_weights(const Recipe& recipe);

/// Applies `validation_split`, and then `augment` to what is left to train on.
void hold_out_and_augment(DatasetSplit& data, const Recipe& recipe);

template <class... Args>
void note(const Recipe& recipe, fmt::format_string<const Args&...> format,
          const Args&... arguments) {
  if (recipe.on_note) recipe.on_note(fmt::format(format, arguments...));
}

}  // namespace tandem::detail
