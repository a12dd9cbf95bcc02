#include "tandem/bench/commands.h"
#include "tandem/bench/outputs.h"
#include "tandem/bench/rows.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/workloads/detectors.h"
#include "tandem/models/data/draw.h"
#include "tandem/models/data/image.h"
#include "tandem/models/data/voc.h"
#include "tandem/models/io/internal/state.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/text.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

namespace fs = std::filesystem;

const zoo::ModelInfo& model_for(const Flags& flags, const ModelDescription& stored) {
  if (!flags.workload.empty() || !stored.model.empty())
    return require_model(flags.workload.empty() ? stored.model : flags.workload);
  const zoo::ModelInfo& full = require_model("yolov3");
  const zoo::ModelInfo& tiny = require_model("yolov3-tiny");
  if (!is_darknet_file(flags.weights))
    return detail::stored_spec(flags.weights, "output_2.1.bias") ? full : tiny;
  // Far more than the tiny network has, and half of the other's backbone.
  return count_darknet_values(flags.weights) > 20'000'000 ? full : tiny;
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

void detect(const Flags& flags) {
  const std::vector<fs::path> drawings = drawing_paths(flags);
  if (!drawings.empty() && !is_image_name(flags.output)) fs::create_directories(flags.output);
  const ModelDescription stored = stored_description(flags.weights);
  const zoo::ModelInfo& info = model_for(flags, stored);
  const Detector detector = make_detector(info, flags);
  const std::vector<std::string> names =
      class_names(flags, stored, model_size(info, flags).classes);
  const auto find = [&](const Tensor& images) {
    const Tensor predictions = detector(images);
    return std::tuple(detector.detections(predictions, flags.suppression),
                      all(isfinite(predictions)));
  };
  std::vector<Traced<std::decay_t<decltype(find)>>> finders;
  for (const Mode mode : flags.modes_or({Mode::graph})) finders.push_back(trace(find, mode));

  Json rows = Json::array();
  for (size_t i = 0; i < flags.files.size(); ++i) {
    const Tensor image = load_image(flags.files[i]);
    const Tensor input = with_memory_order(detector_input(image, detector.size),
                                           flags.is_nhwc() ? Dims{0, 2, 3, 1} : all_axes(4));
    Boxes boxes;
    for (const auto& finder : finders) {
      const auto [found, is_finite] = finder(input.to(default_device()));
      if (!is_finite.item<bool>())
        fail("{}: the scores for {} are not finite; check the weights", flags.weights,
             flags.files[i]);
      boxes = boxes_in(squeeze(found, 0));
      Json& row = rows.emplace_back(settings_row(std::string(info.name), finder.mode(), flags));
      row.update({{"image_size", size_text(detector.size)},
                  {"image", flags.files[i]},
                  {"predictions", predictions_of(boxes, image, names)}});
      if (!flags.json)
        fmt::print("{}{}", rows.size() > 1 ? "\n" : "",
                   text_of(row, flags.suppression.score_threshold));
    }
    if (!drawings.empty()) save_image(drawings[i], draw_boxes(image, boxes, names));
  }
  if (flags.json) print_json(rows);
}

}  // namespace tandem::bench
