#include "tandem/bench/workloads/models.h"

#include "tandem/bench/support/terminal.h"
#include "tandem/models/io/darknet.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::bench {

const zoo::ModelInfo& require_model(const std::string& name) {
  if (const zoo::ModelInfo* info = zoo::find_model(name)) return *info;
  throw UsageError(fmt::format(
      "there is no model '{}'; the models are {}, and `bench list` shows every workload", name,
      detail::model_names()));
}

detail::FirstWeights first_weights(const std::string& weights, const Execution& execution) {
  return {weights, execution.seed, float_dtype(execution.weights_dtype)};
}

Detector make_detector(const ModelOptions& model, const std::string& anchors,
                       const Execution& execution) {
  const zoo::ModelInfo& info = require_model(model.name);
  if (info.is_classifier())
    throw UsageError(fmt::format("{} is no detector; use yolov3 or yolov3-tiny", info.name));
  if (anchors == "fitted") throw UsageError("only fit can fit anchors; give their numbers");
  const zoo::ModelSize size = detail::model_size(info, model.weights, model.image_size);
  const zoo::Yolo network =
      detail::make_model([&] { return info.make(size); }, first_weights(model.weights, execution))
          .as<zoo::Yolo>();
  const size_t levels = network.levels.size();
  if (is_darknet_file(model.weights) && anchors.empty())
    note("{} holds no anchors, so the published ones are used", model.weights);
  const Detector detector(network, size.image,
                          detail::chosen_anchors(anchors, model.weights,
                                                 detail::stored_description(model.weights), levels)
                              .value_or(published_anchors(levels)));
  detector.eval();
  return detector;
}

std::vector<std::string> class_names(const std::string& labels, const std::string& weights,
                                     int64_t classes) {
  std::vector<std::string> names = labels.empty() ? detail::stored_description(weights).class_names
                                                  : detail::read_class_names(labels);
  if (!labels.empty() && std::ssize(names) != classes) {
    fail("{}: has {} name(s), but {} has {} classes; give one name on each line, in class order",
         labels, names.size(), weights, classes);
  }
  while (std::ssize(names) < classes) names.push_back(std::to_string(names.size()));
  return names;
}

Tensor call_model(const nn::AnyModule& model, const Tensor& images, bool is_nhwc) {
  return cast(is_nhwc ? model(transpose(images, {0, 3, 1, 2})) : model(images), f32);
}

}  // namespace tandem::bench
