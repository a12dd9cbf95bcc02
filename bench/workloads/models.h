// From the command line to a zoo model, with its size and its weights.
#pragma once

#include "tandem/bench/support/session.h"
#include "tandem/models/recipes/internal/loading.h"

namespace tandem::bench {

struct ModelOptions {
  std::string name = {};
  std::string weights = {};
  std::optional<Size2d> image_size = {};
};

/// Throws a UsageError that lists the names.
const zoo::ModelInfo& require_model(const std::string& name);

/// Those of the file `weights`, or else seeded random ones, in `--weights-dtype`.
detail::FirstWeights first_weights(const std::string& weights, const Execution& execution);

/// In evaluation mode. `anchors` is as `--anchors` takes them.
Detector make_detector(const ModelOptions& model, const std::string& anchors,
                       const Execution& execution);

/// Those of the file `labels`, or else those stored in `weights`, or else the classes' numbers.
std::vector<std::string> class_names(const std::string& labels, const std::string& weights,
                                     int64_t classes);

/// The f32 logits of images in the format of `--data-format`.
Tensor call_model(const nn::AnyModule& model, const Tensor& images, bool is_nhwc);

}  // namespace tandem::bench
