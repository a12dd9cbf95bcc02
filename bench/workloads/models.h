// From the command line to a zoo model, with its size and its weights.
#pragma once

#include "tandem/bench/flags.h"
#include "tandem/models/zoo/catalog.h"

namespace tandem::bench {

/// Throws a UsageError that lists the names.
const zoo::ModelInfo& require_model(const std::string& name);

/// The usual one, or that of `--weights`, with `--image-size`.
zoo::ModelSize model_size(const zoo::ModelInfo& info, const Flags& flags);

/// With the weights of `--weights`, or else seeded random ones, in `--weights-dtype`.
nn::AnyModule make_model(const std::function<nn::AnyModule()>& make, const Flags& flags);

/// From safetensors, or a Darknet file.
void load_model_weights(const nn::AnyModule& model, const std::string& path);

/// One on each line.
std::vector<std::string> read_class_names(const std::string& path);

/// Those of `--labels`, or else those stored, or else the classes' numbers.
std::vector<std::string> class_names(const Flags& flags, const ModelDescription& stored,
                                     int64_t classes);

/// The f32 logits of images in the format of `--data-format`.
Tensor call_model(const nn::AnyModule& model, const Tensor& images, bool is_nhwc);

/// Weights, and batch norm's means and variances.
int64_t count_parameters(const std::vector<nn::NamedVariable>& state);

}  // namespace tandem::bench
