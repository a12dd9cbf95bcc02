// The zoo's models by name.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "tandem/models/io/checkpoint.h"
#include "tandem/models/nn/sequential.h"
#include "tandem/ops/window.h"

namespace tandem::zoo {

/// How a picture becomes a model's input: take a centred crop, scale to 0..1, then standardise.
struct Preprocessing {
  double crop_fraction = 1;  ///< Of the largest crop that has the input's proportions.
  std::array<float, 3> mean{0, 0, 0};
  std::array<float, 3> stddev{1, 1, 1};

  friend bool operator==(const Preprocessing&, const Preprocessing&) = default;
};

struct ModelSize {
  int64_t channels;  ///< A model whose usual input has 3 takes only 3.
  Size2d image;
  int64_t classes;
};

struct ModelInfo {
  std::string_view name;
  std::string_view description;
  ModelSize size;  ///< The usual one.
  Preprocessing preprocessing;
  std::string_view head;  ///< The name of the layer that gives the logits, if there is one.
  nn::AnyModule (*make)(const ModelSize& size);

  bool is_classifier() const { return !head.empty(); }
};

std::span<const ModelInfo> models();

/// Null if there is none. Letter case does not matter.
const ModelInfo* find_model(std::string_view name);

/// For a checkpoint.
ModelDescription describe(const ModelInfo& info, const ModelSize& size,
                          std::vector<std::string> class_names = {});

/// The size of the model that a checkpoint or plain weights were saved from. The second tell only
/// the number of classes.
ModelSize stored_size(const ModelInfo& info, const std::filesystem::path& path);

}  // namespace tandem::zoo
