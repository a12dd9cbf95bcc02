#include "tandem/bench/workloads/detectors.h"

#include <sstream>

#include "tandem/bench/numbers.h"
#include "tandem/bench/terminal.h"
#include "tandem/models/io/darknet.h"
#include "tandem/models/nn/init.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::bench {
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

std::optional<Anchors> chosen_anchors(const Flags& flags, const ModelDescription& stored,
                                      size_t levels) {
  if (flags.anchors == "published") return published_anchors(levels);
  if (flags.anchors == "fitted") return std::nullopt;
  if (!flags.anchors.empty()) return parse_anchors("--anchors", flags.anchors, levels);
  if (!stored.settings.contains("anchors")) return std::nullopt;
  return parse_anchors(flags.weights, stored.settings.at("anchors"), levels);
}

Detector make_detector(const zoo::ModelInfo& info, const Flags& flags) {
  if (info.is_classifier())
    throw UsageError(fmt::format("{} is no detector; use yolov3 or yolov3-tiny", info.name));
  if (flags.anchors == "fitted") throw UsageError("only fit can fit anchors; give their numbers");
  const zoo::ModelSize size = model_size(info, flags);
  const zoo::Yolo network = make_model([&] { return info.make(size); }, flags).as<zoo::Yolo>();
  const size_t levels = network.levels.size();
  if (is_darknet_file(flags.weights) && flags.anchors.empty())
    note("{} holds no anchors, so the published ones are used", flags.weights);
  const Detector detector(network, size.image,
                          chosen_anchors(flags, stored_description(flags.weights), levels)
                              .value_or(published_anchors(levels)));
  detector.eval();
  return detector;
}

}  // namespace tandem::bench
