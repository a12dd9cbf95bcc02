// A recipe's options: their ranges, their defaults, and those that a checkpoint remembers.
//
// A message names an option as Recipe::name, which `bench` turns into its flag.
#pragma once

#include "tandem/models/recipes/recipe.h"

namespace tandem::detail {

/// Of a list with commas.
std::vector<std::string> items_of(const std::string& list);

/// Whether `text` is a value of Recipe::loss_scale.
bool is_loss_scale(const std::string& text);
std::optional<nn::LossScaler> make_scaler(const std::string& loss_scale);

/// Checks the options, and fills in all that do not depend on the data. `resume_from` is then set
/// if there is a checkpoint to resume.
Recipe completed(Recipe recipe);

/// The options that a checkpoint remembers, as its settings.
std::map<std::string, std::string> remembered_settings(Recipe recipe);

/// Nothing if all is in f32.
std::optional<DType> autocast_of(DType dtype, DType weights_dtype);

inline bool is_first_rank(const Recipe& recipe) {
  return recipe.communicator == nullptr || recipe.communicator->rank() == 0;
}

inline int ranks_of(const Recipe& recipe) {
  return recipe.communicator != nullptr ? recipe.communicator->size() : 1;
}

}  // namespace tandem::detail
