#include "tandem/models/recipes/internal/loading.h"

#include <sstream>

#include "tandem/models/io/darknet.h"
#include "tandem/models/io/internal/file.h"
#include "tandem/models/io/internal/names.h"
#include "tandem/models/io/internal/numbers.h"
#include "tandem/models/io/weights.h"
#include "tandem/models/nn/init.h"
#include "tandem/runtime/generator.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {
namespace {

Anchors parse_anchors(const std::string& source, std::string text, size_t levels) {
  std::ranges::replace(text, ',', ' ');
  std::istringstream words(text);
  Anchors anchors(3 * levels);
  const auto next = [&] {
    std::string word;
    words >> word;
    return parse_number<float>(word).value_or(0);
  };
  for (auto& anchor : anchors) anchor = {next(), next()};
  const auto is_size = [](const auto& anchor) {
    const auto [width, height] = anchor;
    return width > 0 && height > 0;
  };
  if (std::string rest; words >> rest || !std::ranges::all_of(anchors, is_size))
    fail("{}: the anchors must be {} widths and heights, as in 10,14,23,27,...", source,
         3 * levels);
  return anchors;
}

}  // namespace

std::string model_names() {
  std::string names;
  for (const zoo::ModelInfo& info : zoo::models())
    names += fmt::format("{}{}", names.empty() ? "" : ", ", info.name);
  return names;
}

zoo::ModelSize model_size(const zoo::ModelInfo& info, const std::string& weights,
                          std::optional<Size2d> image_size) {
  zoo::ModelSize size = info.size;
  if (is_darknet_file(weights)) {
    if (info.is_classifier()) fail("{}: Darknet's weights are for yolov3 and yolov3-tiny", weights);
    size.classes = darknet_classes(info, weights).value_or(size.classes);
  } else if (!weights.empty()) {
    size = zoo::stored_size(info, weights);
  }
  size.image = image_size.value_or(size.image);
  return size;
}

nn::AnyModule make_model(const std::function<nn::AnyModule()>& make, const FirstWeights& weights) {
  manual_seed(weights.seed);
  std::optional<nn::ShapesOnly> shapes_only;
  if (!weights.path.empty()) shapes_only.emplace();
  const nn::AnyModule model = make();
  if (shapes_only) load_model_weights(model, weights.path);
  return model.with_weights_dtype(weights.dtype);
}

void load_model_weights(const nn::AnyModule& model, const std::string& path) {
  if (is_darknet_file(path)) {
    load_darknet_weights(model.state(), path);
  } else {
    load_weights(model, path);
  }
}

std::vector<std::string> read_class_names(const std::string& path) {
  std::vector<std::string> names = read_lines(path);
  bool has_warned = false;
  for (std::string& name : names) {
    const std::string raw =
        std::exchange(name, has_warned ? as_utf8(name) : class_name(name, path));
    has_warned = has_warned || name != raw;
  }
  return names;
}

int64_t count_parameters(const std::vector<nn::NamedVariable>& state) {
  int64_t count = 0;
  for (const auto& entry : state) count += entry.variable.spec().numel();
  return count;
}

std::optional<int64_t> darknet_classes(const zoo::ModelInfo& info, const std::string& path) {
  const nn::ShapesOnly shapes_only;
  const auto count = [&](int64_t classes) {
    return count_parameters(info.make({3, 32, classes}).state());
  };
  const int64_t more = count_darknet_values(path) - count(1);
  const int64_t each = count(2) - count(1);
  return more >= 0 && more % each == 0 ? std::optional(1 + (more / each)) : std::nullopt;
}

ModelDescription stored_description(const std::string& weights) {
  if (weights.empty() || is_darknet_file(weights)) return {};
  return read_description(weights).value_or(ModelDescription());
}

std::string anchors_text(const Anchors& anchors) {
  std::string text;
  for (const auto [width, height] : anchors)
    text += fmt::format("{}{},{}", text.empty() ? "" : ",", width, height);
  return text;
}

std::optional<Anchors> chosen_anchors(const std::string& asked, const std::string& weights,
                                      const ModelDescription& stored, size_t levels) {
  if (asked == "published") return published_anchors(levels);
  if (asked == "fitted") return std::nullopt;
  if (!asked.empty()) return parse_anchors("Recipe::anchors", asked, levels);
  if (!stored.settings.contains("anchors")) return std::nullopt;
  return parse_anchors(weights, stored.settings.at("anchors"), levels);
}

}  // namespace tandem::detail
