#include "tandem/models/io/checkpoint.h"

#include <cmath>

#include "tandem/models/io/internal/json.h"
#include "tandem/models/io/internal/state.h"
#include "tandem/models/io/internal/tensor_store.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/reduce.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

using nlohmann::json;

constexpr int checkpoint_version = 2;

std::vector<nn::NamedVariable> joined(std::vector<nn::NamedVariable> weights,
                                      const std::vector<nn::NamedVariable>& training) {
  for (const auto& [name, variable] : training)
    weights.push_back({std::string(detail::training_prefix) + name, variable});
  return weights;
}

}  // namespace

void save_checkpoint(const std::vector<nn::NamedVariable>& weights,
                     const std::vector<nn::NamedVariable>& training,
                     const std::filesystem::path& path, const ModelDescription& description) {
  const NoGrad no_grad;
  for (const auto& [name, variable] : weights) {
    Tensor is_sound = isfinite(variable);
    if (!variable.trainable() && is_float(variable.dtype()))
      is_sound = logical_or(is_sound, variable == -HUGE_VAL);  // As in a mask.
    if (!all(is_sound).item<bool>()) {
      fail("{}: not written, because {} has NaN or infinity; lower the learning rate",
           path.string(), name);
    }
  }
  TensorFile contents = detail::contents_of(joined(weights, training), path);
  contents.metadata = {{"tandem.format_version", std::to_string(checkpoint_version)},
                       {"tandem.model", detail::as_utf8(description.model)},
                       {"tandem.settings", detail::json_text(json(description.settings))},
                       {"tandem.class_names", detail::json_text(json(description.class_names))}};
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
  std::map<std::string, std::string> metadata = detail::TensorStore(path).metadata();
  if (!metadata.contains("tandem.format_version")) return std::nullopt;
  if (const std::string& version = metadata["tandem.format_version"];
      version != "1" && version != std::to_string(checkpoint_version)) {
    fail(
        "{}: is a checkpoint of format version {}, and this Tandem reads versions 1 to {}; use a "
        "newer one",
        path.string(), version, checkpoint_version);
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
