// From `bench fit`'s flags to an optimizer and the options of td::fit.
#pragma once

#include "tandem/bench/flags.h"
#include "tandem/models/train/fit.h"

namespace tandem::bench {

/// Of a list with commas.
std::vector<std::string> items_of(const std::string& list);

/// `flags`, with those that were left out taken from the checkpoint to resume, or else defaults.
/// `resume` is left set only if there is such a checkpoint.
Flags complete_recipe(Flags flags);

/// Sets the defaults for pretrained weights whose last layer is replaced.
void adapt_to_new_head(Flags& flags);

/// Sets a detector's epochs and warm-up from the data's size, unless they are given.
void adapt_to_detection(Flags& flags, const Dataset& data);

/// The flags that a checkpoint remembers, as its settings.
std::map<std::string, std::string> recipe_settings(Flags flags);

/// Applies `--freeze`.
void freeze(const nn::AnyModule& model, const Flags& flags);

std::unique_ptr<nn::Optimizer> make_optimizer(const nn::AnyModule& model, const Flags& flags);

/// With the callbacks that steer the run, but none that report or save.
FitOptions fit_options(const Dataset& data, const Flags& flags);

}  // namespace tandem::bench
