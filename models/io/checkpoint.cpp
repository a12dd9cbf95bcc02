#include "tandem/models/io/checkpoint.h"

#include "tandem/models/io/internal/json.h"
#include "tandem/models/io/internal/state.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/reduce.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

using nlohmann::json;

constexpr int checkpoint_version = 1;

std::vector<nn::NamedVariable> joined(std::vector<nn::NamedVariable> weights,
                                      const std::vector<nn::NamedVariable>& training) {
  for (const auto& [name, variable] : training)
    weights.push_back({std::string(detail::training_prefix) + name, variable});
  return weights;
}

// Class names come from folders, whose names need not be UTF-8.
std::string dumped(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace

void save_checkpoint(const std::vector<nn::NamedVariable>& weights,
                     const std::vector<nn::NamedVariable>& training,
                     const std::filesystem::path& path, const ModelDescription& description) {
  const NoGrad no_grad;
  for (const auto& [name, variable] : weights) {
    if (!all(isfinite(variable)).item<bool>()) {
      fail("{}: not written, because {} has NaN or infinity; lower the learning rate",
           path.string(), name);
    }
  }
  TensorFile contents = detail::contents_of(joined(weights, training), path);
  contents.metadata = {{"tandem.format_version", std::to_string(checkpoint_version)},
                       {"tandem.model", description.model},
                       {"tandem.settings", dumped(description.settings)},
                       {"tandem.class_names", dumped(description.class_names)}};
  save_safetensors(path, contents);
}

void load_checkpoint(const std::vector<nn::NamedVariable>& weights,
                     const std::vector<nn::NamedVariable>& training,
                     const std::filesystem::path& path) {
  if (!read_description(path)) {
    fail("{}: holds weights, but no training state to resume; load them as weights", path.string());
  }
  detail::load_state(joined(weights, training), path,
                     "the checkpoint does not fit this run; resume with the model, optimizer, "
                     "frozen layers, loss scaling, metrics and callbacks that it was saved with",
                     [](const std::string&) { return false; });
}

std::optional<ModelDescription> read_description(const std::filesystem::path& path) {
  std::map<std::string, std::string> metadata = peek_safetensors(path).metadata;
  if (!metadata.contains("tandem.format_version")) return std::nullopt;
  if (metadata["tandem.format_version"] != std::to_string(checkpoint_version)) {
    fail(
        "{}: is a checkpoint of format version {}, and this Tandem reads version {}; use a newer "
        "one",
        path.string(), metadata["tandem.format_version"], checkpoint_version);
  }
  try {
    ModelDescription description{metadata["tandem.model"]};
    detail::parse_json(metadata["tandem.settings"]).get_to(description.settings);
    detail::parse_json(metadata["tandem.class_names"]).get_to(description.class_names);
    return description;
  } catch (const json::exception& error) {
    fail("{}: its settings or class names are damaged ({}); save it again", path.string(),
         error.what());
  }
}

}  // namespace tandem
