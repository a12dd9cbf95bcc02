#include "tandem/bench/workloads/models.h"

#include "tandem/bench/workloads/detectors.h"
#include "tandem/models/io/darknet.h"
#include "tandem/models/io/internal/file.h"
#include "tandem/models/io/weights.h"
#include "tandem/models/nn/init.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/generator.h"
#include "tandem/runtime/internal/text.h"

namespace tandem::bench {

const zoo::ModelInfo& require_model(const std::string& name) {
  if (const zoo::ModelInfo* info = zoo::find_model(name)) return *info;
  std::string names;
  for (const zoo::ModelInfo& info : zoo::models())
    names += fmt::format("{}{}", names.empty() ? "" : ", ", info.name);
  throw UsageError(fmt::format(
      "there is no model '{}'; the models are {}, and `bench list` shows every workload", name,
      names));
}

zoo::ModelSize model_size(const zoo::ModelInfo& info, const Flags& flags) {
  zoo::ModelSize size = info.size;
  if (is_darknet_file(flags.weights)) {
    if (info.is_classifier())
      fail("{}: Darknet's weights are for yolov3 and yolov3-tiny", flags.weights);
    size.classes = darknet_classes(info, flags.weights).value_or(size.classes);
  } else if (!flags.weights.empty()) {
    size = zoo::stored_size(info, flags.weights);
  }
  size.image = flags.image_size.value_or(size.image);
  return size;
}

nn::AnyModule make_model(const std::function<nn::AnyModule()>& make, const Flags& flags) {
  manual_seed(flags.seed);
  std::optional<nn::ShapesOnly> shapes_only;
  if (!flags.weights.empty()) shapes_only.emplace();
  const nn::AnyModule model = make();
  if (shapes_only) load_model_weights(model, flags.weights);
  return model.with_weights_dtype(float_dtype(flags.weights_dtype));
}

void load_model_weights(const nn::AnyModule& model, const std::string& path) {
  if (is_darknet_file(path)) {
    load_darknet_weights(model.state(), path);
  } else {
    load_weights(model, path);
  }
}

std::vector<std::string> read_class_names(const std::string& path) {
  std::vector<std::string> names = detail::read_lines(path);
  bool has_warned = false;
  for (std::string& name : names) {
    const std::string raw =
        std::exchange(name, has_warned ? detail::as_utf8(name) : detail::class_name(name, path));
    has_warned = has_warned || name != raw;
  }
  return names;
}

std::vector<std::string> class_names(const Flags& flags, const ModelDescription& stored,
                                     int64_t classes) {
  std::vector<std::string> names =
      flags.labels.empty() ? stored.class_names : read_class_names(flags.labels);
  if (!flags.labels.empty() && std::ssize(names) != classes) {
    fail("{}: has {} name(s), but {} has {} classes; give one name on each line, in class order",
         flags.labels, names.size(), flags.weights, classes);
  }
  while (std::ssize(names) < classes) names.push_back(std::to_string(names.size()));
  return names;
}

Tensor call_model(const nn::AnyModule& model, const Tensor& images, bool is_nhwc) {
  return cast(is_nhwc ? model(transpose(images, {0, 3, 1, 2})) : model(images), f32);
}

int64_t count_parameters(const std::vector<nn::NamedVariable>& state) {
  int64_t count = 0;
  for (const auto& entry : state) count += entry.variable.spec().numel();
  return count;
}

}  // namespace tandem::bench
