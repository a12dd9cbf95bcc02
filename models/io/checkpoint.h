// A checkpoint is a safetensors file: the weights under their own names, the rest of a training
// run's state under `training/`, and a description in the metadata. docs/formats.md has the
// format.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "tandem/models/nn/module.h"

namespace tandem {

/// What it takes to build the model again, and to name its outputs.
struct ModelDescription {
  std::string model;
  std::map<std::string, std::string> settings = {};
  std::vector<std::string> class_names = {};
};

/// Writes whole or not at all. Refuses weights that are not finite, which would replace good ones.
void save_checkpoint(const std::vector<nn::NamedVariable>& weights,
                     const std::vector<nn::NamedVariable>& training,
                     const std::filesystem::path& path, const ModelDescription& description);

/// The file must hold exactly these Variables. If it throws, nothing has changed. To load only the
/// weights, call load_weights.
void load_checkpoint(const std::vector<nn::NamedVariable>& weights,
                     const std::vector<nn::NamedVariable>& training,
                     const std::filesystem::path& path);

/// Nothing for plain weights. Reads only the header.
std::optional<ModelDescription> read_description(const std::filesystem::path& path);

}  // namespace tandem
