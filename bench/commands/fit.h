// `bench fit`: carries out a training recipe, once in each mode.
#pragma once

#include "tandem/bench/support/outputs.h"
#include "tandem/bench/support/session.h"
#include "tandem/models/recipes/recipe.h"

namespace tandem::bench {

struct FitCommandOptions {
  Recipe recipe;  ///< Without what the session's flags say.
  std::string reduce_dtype = "f32";
  bool overwrites = false;
};

void fit_command(const FitCommandOptions& options, const Session& session);
Files files_of(const FitCommandOptions& options, const Session& session);

}  // namespace tandem::bench
