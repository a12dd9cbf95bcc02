// From `bench fit`'s flags to a model and the data that suits it.
#pragma once

#include "tandem/bench/flags.h"
#include "tandem/bench/study/internal/output.h"
#include "tandem/models/io/checkpoint.h"
#include "tandem/models/nn/losses.h"
#include "tandem/models/nn/sequential.h"
#include "tandem/models/train/dataset.h"
#include "tandem/models/train/fit.h"
#include "tandem/models/zoo/catalog.h"

namespace tandem::bench {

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
  /// Further fields for the trained model's row.
  std::function<Json(const nn::AnyModule&)> final_scores = nullptr;
};

/// `flags` is a complete recipe.
Problem make_problem(const Flags& flags);

Problem detection_problem(const zoo::ModelInfo& info, const Flags& flags);

/// `--samples` of them, each the same in every epoch.
DatasetPtr synthetic_samples(const Flags& flags, std::function<Sample(const Generator&)> draw);

}  // namespace tandem::bench
