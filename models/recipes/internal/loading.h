// From names and files to a zoo model, with its size, its weights and its anchors.
#pragma once

#include "tandem/models/detection/detector.h"
#include "tandem/models/zoo/catalog.h"

namespace tandem::detail {

/// Where a model's first weights come from.
struct FirstWeights {
  std::string path;  ///< Safetensors or Darknet's. Empty for random ones.
  uint64_t seed = 0;
  DType dtype = f32;
};

/// The zoo's, with commas.
std::string model_names();

/// The usual one, or that of `weights`, with any `image_size`.
zoo::ModelSize model_size(const zoo::ModelInfo& info, const std::string& weights,
                          std::optional<Size2d> image_size);

nn::AnyModule make_model(const std::function<nn::AnyModule()>& make, const FirstWeights& weights);

/// From safetensors, or a Darknet file.
void load_model_weights(const nn::AnyModule& model, const std::string& path);

/// Empty for plain weights, a Darknet file, or no file.
ModelDescription stored_description(const std::string& weights);

/// One on each line.
std::vector<std::string> read_class_names(const std::string& path);

/// Weights, and batch norm's means and variances.
int64_t count_parameters(const std::vector<nn::NamedVariable>& state);

/// The class count with which the model has as many numbers as the Darknet file, if there is one.
std::optional<int64_t> darknet_classes(const zoo::ModelInfo& info, const std::string& path);

/// As "width,height,width,height,...".
std::string anchors_text(const Anchors& anchors);

/// Those that `asked` spells out or calls published. If it is empty, any that are `stored` in the
/// file `weights`.
std::optional<Anchors> chosen_anchors(const std::string& asked, const std::string& weights,
                                      const ModelDescription& stored, size_t levels);

}  // namespace tandem::detail
