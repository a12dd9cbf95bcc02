// From `bench fit`'s flags to a model and the data that suits it.
#pragma once

#include "tandem/bench/flags.h"
#include "tandem/models/io/checkpoint.h"
#include "tandem/models/nn/sequential.h"
#include "tandem/models/train/dataset.h"

namespace tandem::bench {

struct Problem {
  DatasetSplit data;
  ModelDescription description;
  /// Each call gives the same first weights, in a module of its own.
  std::function<nn::AnyModule()> make_model;
  bool has_new_head = false;
  std::optional<int64_t> batch = std::nullopt;  ///< If the model takes only one size.
};

/// `flags` is a complete recipe.
Problem make_problem(const Flags& flags);

/// Applies `--freeze`.
void freeze(const nn::AnyModule& model, const Flags& flags);

}  // namespace tandem::bench
