// yolov3-tf2's experiment: inference at three sizes, and an epoch of the tiny model in four ways.
#include <cmath>

#include "tandem/bench/commands.h"
#include "tandem/bench/rows.h"
#include "tandem/bench/study/internal/harness.h"
#include "tandem/bench/study/internal/runnable.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/suites/suite.h"
#include "tandem/bench/terminal.h"
#include "tandem/bench/training/problem.h"
#include "tandem/bench/workloads/detectors.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

constexpr int64_t voc2012_training_pictures = 5717;
constexpr double learning_rate = 1e-3;

std::vector<Size2d> inference_sizes(const Flags& flags) {
  if (flags.image_size) return {*flags.image_size};
  return flags.is_quick ? std::vector<Size2d>{96, 128, 192} : std::vector<Size2d>{320, 416, 608};
}

// Random weights find nothing, so the predictions are an output too, for the modes to agree on.
Study time_inference(const zoo::ModelInfo& info, Size2d size, Flags flags) {
  flags.image_size = size;
  const Detector detector = make_detector(info, flags);
  const Step step = [detector, is_nhwc = flags.is_nhwc()](const TensorList& inputs) {
    const Tensor predictions = detector(is_nhwc ? transpose(inputs[0], {0, 3, 1, 2}) : inputs[0]);
    return TensorList{predictions, relu(detector.detections(predictions))};
  };
  StudyOptions options;
  options.name = info.name;
  options.modes = flags.modes_or(options.modes);
  options.profile = false;
  options.measure = {.warmup = flags.warmup.value_or(2),
                     .samples = flags.iters.value_or(flags.is_quick ? 7 : 20)};
  options.settings = settings_of(flags);
  options.settings["image_size"] = size_text(size);
  options.settings["label"] = "detect";
  return run_study(options, Subject{step, {random_images(1, size, flags.is_nhwc(), flags.seed)}});
}

Flags training_flags(Flags flags) {
  flags.workload = "yolov3-tiny";
  flags.task = "train";
  flags.anchors = "published";
  flags.data_format = "nhwc";
  flags.batch = flags.batch.value_or(8);
  flags.image_size = flags.image_size.value_or(flags.is_quick ? 128 : 416);
  FitFlags& fit = flags.fit;
  fit.loss = "published";
  fit.augment = "none";
  if (!flags.given.contains("--samples"))
    fit.samples = flags.is_quick ? 64 : voc2012_training_pictures;
  if (fit.data.empty()) fit.data = "synthetic";
  if (fit.data == "synthetic") fit.classes = 20;
  return flags;
}

// Each step's loss.
std::vector<double> train_epoch(const nn::AnyModule& model, const Problem& problem, bool uses_fit,
                                Mode mode, const Flags& flags) {
  const nn::Adam adam(model.parameters(), learning_rate);
  const ScoreFunction loss = problem.loss(model);
  const int64_t batch = flags.batch.value_or(1);
  if (uses_fit)
    return fit(model, adam, loss, *problem.data.training,
               {.mode = mode, .batch = batch, .seed = flags.seed})
        .step_losses;
  const auto step = trace(
      [&](const Tensor& images, const Tensor& targets) {
        Tape tape;
        Tensor value = loss(model(images), targets);
        adam.minimize(tape, value);
        return value;
      },
      mode);
  std::vector<double> losses;
  Loader loader(*problem.data.training, {.batch = batch, .seed = flags.seed});
  while (const std::optional<Sample> next = loader.next())
    losses.push_back(
        step(next->input.to(default_device()), next->target.to(default_device())).item<double>());
  return losses;
}

std::string time_training(const Problem& problem, const Flags& flags, Json& rows) {
  Table table({"yolov3-tiny, one epoch", ">time", ">examples/s", ">first loss", ">last loss"});
  std::optional<double> first_loss;
  for (const std::string label : {"eager_fit", "fit", "eager_tape", "traced_tape"}) {
    note("an epoch of {}", label);
    const Mode mode = label.starts_with("eager") ? Mode::eager : Mode::graph;
    require_mode(mode);
    const nn::AnyModule model = problem.make_model();
    std::vector<double> losses;
    const double seconds = seconds_of(
        [&] { losses = train_epoch(model, problem, label.ends_with("fit"), mode, flags); });
    first_loss = first_loss.value_or(losses[0]);
    if (!(std::abs((losses[0] / *first_loss) - 1) <= tolerance_for(float_dtype(flags.dtype))) ||
        !std::isfinite(losses.back()))
      fail("the losses of {} are not those of eager_fit, so no time is reported", label);
    const double rate = static_cast<double>(problem.data.training->size()) / seconds;
    const auto& settings = problem.description.settings;
    rows.emplace_back(settings_row(flags.workload, mode, flags))
        .update({{"label", label},
                 {"data", flags.fit.data},
                 {"batch", flags.batch.value_or(1)},
                 {"image_size", settings.at("height") + "x" + settings.at("width")},
                 {"quick", flags.is_quick},
                 {"steps", losses.size()},
                 {"wall_s", seconds},
                 {"epoch_s", Json::array({seconds})},
                 {"items_per_s", rate},
                 {"step_losses", losses}});
    table.add({label, seconds_text(seconds), fmt::format("{:.1f}", rate),
               fmt::format("{:.5g}", losses[0]), fmt::format("{:.5g}", losses.back())});
  }
  return table.text();
}

double estimate(const std::vector<std::string>& models, const std::optional<Problem>& problem,
                const Flags& flags) {
  const auto pace = [&](const std::string& name, Size2d size) {
    constexpr int64_t side = 160;
    Flags small = flags;
    small.image_size = side;
    const Pace own = pace_of(make_detector(require_model(name), small), side);
    const double scale = static_cast<double>(size.height * size.width) / (side * side);
    return Pace{own.infer_s * scale, own.train_s * scale};
  };
  Size2d all_sizes{1, 0};
  for (const Size2d size : inference_sizes(flags)) all_sizes.width += size.height * size.width;
  const auto calls = flags.modes_or({all_modes.begin(), all_modes.end()}).size() *
                     (flags.iters.value_or(flags.is_quick ? 7 : 20) + 4);
  double seconds = 0;
  for (const std::string& name : models)
    seconds += pace(name, all_sizes).infer_s * static_cast<double>(calls);
  if (problem) {
    seconds += pace("yolov3-tiny", training_flags(flags).image_size.value_or(0)).train_s * 4 *
               static_cast<double>(problem->data.training->size());
  }
  return seconds;
}

}  // namespace

void yolo_suite(const Flags& flags) {
  const bool has_task = flags.given.contains("--task");
  const std::vector<std::string> models =
      flags.trains() ? std::vector<std::string>() : flags.suite.models;
  std::optional<Problem> problem;
  if (!has_task || flags.trains()) {
    const DeviceScope data_on_host(cpu());
    problem = make_problem(training_flags(flags));
  }
  announce(flags, estimate(models, problem, flags));

  Json rows = Json::array();
  std::vector<Study> studies;
  for (const std::string& name : models) {
    for (const Size2d size : inference_sizes(flags)) {
      note("{} at {}x{}", name, size.height, size.width);
      Study& result = studies.emplace_back(time_inference(require_model(name), size, flags));
      for (const Json& row : rows_of(result)) rows.emplace_back(row)["quick"] = flags.is_quick;
      result.options.name += " " + size_text(size);
    }
  }
  std::string text = studies.empty() ? "" : timing_table(studies);
  if (problem)
    text += (text.empty() ? "" : "\n") + time_training(*problem, training_flags(flags), rows);
  print_results(flags, rows, text);
}

}  // namespace tandem::bench
