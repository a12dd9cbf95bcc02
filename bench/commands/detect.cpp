#include "tandem/bench/commands/detect.h"

#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/support/rows.h"
#include "tandem/models/data/draw.h"
#include "tandem/models/data/image.h"
#include "tandem/models/data/voc.h"
#include "tandem/models/io/darknet.h"
#include "tandem/models/io/internal/state.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/text.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

namespace fs = std::filesystem;

// One picture goes to the file `--output`, and several into that folder.
std::vector<fs::path> drawing_paths(const DetectOptions& options) {
  if (options.output.empty()) return {};
  if (is_image_name(options.output)) {
    if (options.images.size() > 1)
      throw UsageError("for several pictures, --output names a folder");
    return {options.output};
  }
  if (fs::path(options.output).has_extension() && !fs::is_directory(options.output))
    throw UsageError("--output is a .png or .jpg file, or a folder");
  std::vector<fs::path> paths;
  paths.reserve(options.images.size());
  for (const fs::path file : options.images)
    paths.push_back(options.output / file.filename().replace_extension(".png"));
  return paths;
}

const zoo::ModelInfo& model_for(const ModelOptions& model) {
  const ModelDescription stored = detail::stored_description(model.weights);
  if (!model.name.empty() || !stored.model.empty())
    return require_model(model.name.empty() ? stored.model : model.name);
  const zoo::ModelInfo& full = require_model("yolov3");
  const zoo::ModelInfo& tiny = require_model("yolov3-tiny");
  if (!is_darknet_file(model.weights))
    return detail::stored_spec(model.weights, "output_2.1.bias") ? full : tiny;
  // Far more than the tiny network has, and half of the other's backbone.
  return count_darknet_values(model.weights) > 20'000'000 ? full : tiny;
}

Json predictions_of(const Boxes& boxes, const Tensor& image,
                    const std::vector<std::string>& names) {
  const auto height = static_cast<float>(image.size(0));
  const auto width = static_cast<float>(image.size(1));
  Json predictions = Json::array();
  for (const Box& box : boxes) {
    predictions.push_back(
        {{"class", box.label},
         {"label", names[box.label]},
         {"score", box.score},
         {"box", {box.x1 * width, box.y1 * height, box.x2 * width, box.y2 * height}}});
  }
  return predictions;
}

std::string text_of(const Json& row, double threshold) {
  Table table({">class", ">score", ">x1", ">y1", ">x2", ">y2", "label"});
  for (const Json& found : row["predictions"]) {
    const auto corner = [&](int i) { return fmt::format("{:.0f}", found["box"][i].get<double>()); };
    table.add({found["class"].dump(), fmt::format("{:.1f}%", 100 * found["score"].get<double>()),
               corner(0), corner(1), corner(2), corner(3), found["label"]});
  }
  return fmt::format("{} ({}, {})\n{}", detail::printable(row["image"].get<std::string>()),
                     row["workload"].get<std::string>(), row["mode"].get<std::string>(),
                     row["predictions"].empty()
                         ? fmt::format("nothing scores above {}\n", threshold)
                         : table.text());
}

}  // namespace

Files files_of(const DetectOptions& options, const Session& /*session*/) {
  Files files{.overwrites = options.overwrites};
  files.add_model(options.model.name, options.model.weights, options.labels);
  files.add_inputs(options.images);
  for (const fs::path& path : drawing_paths(options)) files.outputs.push_back({"--output", path});
  return files;
}

void detect_command(const DetectOptions& options, const Session& session) {
  const Execution& execution = session.execution;
  const std::vector<fs::path> drawings = drawing_paths(options);
  if (!drawings.empty() && !is_image_name(options.output)) fs::create_directories(options.output);
  const auto& [name, weights, image_size] = options.model;
  const zoo::ModelInfo& info = model_for(options.model);
  const Detector detector =
      make_detector({std::string(info.name), weights, image_size}, options.anchors, execution);
  const std::vector<std::string> names =
      class_names(options.labels, weights, detail::model_size(info, weights, image_size).classes);
  const auto find = [&](const Tensor& images) {
    const Tensor predictions = detector(images);
    return std::tuple(detector.detections(predictions, options.suppression),
                      all(isfinite(predictions)));
  };
  std::vector<Traced<std::decay_t<decltype(find)>>> finders;
  for (const Mode mode : execution.modes_or({Mode::graph})) finders.push_back(trace(find, mode));

  Json rows = Json::array();
  for (size_t i = 0; i < options.images.size(); ++i) {
    const Tensor image = load_image(options.images[i]);
    const Tensor input = with_memory_order(detector_input(image, detector.size),
                                           execution.is_nhwc() ? Dims{0, 2, 3, 1} : all_axes(4));
    Boxes boxes;
    for (const auto& finder : finders) {
      const auto [found, is_finite] = finder(input.to(default_device()));
      if (!is_finite.item<bool>())
        fail("{}: the scores for {} are not finite; check the weights", weights, options.images[i]);
      boxes = boxes_in(squeeze(found, 0));
      Json& row =
          rows.emplace_back(settings_row(std::string(info.name), finder.mode(), session, weights));
      row.update({{"image_size", size_text(detector.size)},
                  {"image", options.images[i]},
                  {"predictions", predictions_of(boxes, image, names)}});
      if (!session.json)
        fmt::print("{}{}", rows.size() > 1 ? "\n" : "",
                   text_of(row, options.suppression.score_threshold));
    }
    if (!drawings.empty()) save_image(drawings[i], draw_boxes(image, boxes, names));
  }
  if (session.json) print_json(rows);
}

}  // namespace tandem::bench
