// The zoo's models by name.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "tandem/models/nn/sequential.h"
#include "tandem/ops/window.h"

namespace tandem::zoo {

/// How a picture becomes a model's input: take a centred crop, scale to 0..1, then standardise.
struct Preprocessing {
  double crop_fraction = 1;  ///< Of the largest crop that has the input's proportions.
  std::array<float, 3> mean{0, 0, 0};
  std::array<float, 3> stddev{1, 1, 1};
};

struct ModelInfo {
  std::string_view name;
  std::string_view description;
  int64_t channels;
  Size2d image;
  int64_t classes;
  Preprocessing preprocessing;
  nn::AnyModule (*make)(int64_t classes, Size2d image);
};

std::span<const ModelInfo> models();

/// Null if there is none. Letter case does not matter.
const ModelInfo* find_model(std::string_view name);

}  // namespace tandem::zoo
