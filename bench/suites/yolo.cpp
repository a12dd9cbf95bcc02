#include "tandem/bench/suites/yolo.h"

#include <cmath>

#include "tandem/bench/study/internal/harness.h"
#include "tandem/bench/study/internal/runnable.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/suites/suite.h"
#include "tandem/bench/support/rows.h"
#include "tandem/bench/support/terminal.h"
#include "tandem/models/recipes/internal/problem.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

using detail::Problem;

constexpr int64_t voc2012_training_pictures = 5717;
constexpr double yolo_learning_rate = 1e-3;

std::vector<Size2d> inference_sizes(const SuiteSizes& sizes) {
  if (sizes.image_size) return {*sizes.image_size};
  return sizes.is_quick ? std::vector<Size2d>{96, 128, 192} : std::vector<Size2d>{320, 416, 608};
}

// Random weights find nothing, so the predictions are an output too, for the modes to agree on.
Study time_inference(const std::string& name, Size2d size, bool is_quick, const Session& session) {
  const Detector detector = make_detector({name, "", size}, "", session.execution);
  const Step step = [detector, is_nhwc = session.execution.is_nhwc()](const TensorList& inputs) {
    const Tensor predictions = detector(is_nhwc ? transpose(inputs[0], {0, 3, 1, 2}) : inputs[0]);
    return TensorList{predictions, relu(detector.detections(predictions))};
  };
  StudyOptions options;
  options.name = name;
  options.modes = session.execution.modes_or(options.modes);
  options.profile = false;
  options.measure = {.warmup = session.timing.warmup.value_or(2),
                     .samples = session.timing.iters.value_or(is_quick ? 7 : 20)};
  options.settings = settings_of(session);
  options.settings["image_size"] = size_text(size);
  options.settings["label"] = "detect";
  return run_study(
      options,
      Subject{step, {random_images(1, size, session.execution.is_nhwc(), session.execution.seed)}});
}

Size2d training_size(const SuiteSizes& sizes) {
  return sizes.image_size.value_or(sizes.is_quick ? 128 : 416);
}

// It gives the model and the data. The loops that are timed are this file's.
Recipe recipe_of(const YoloSuiteOptions& options, const Execution& execution) {
  return {
      .model = "yolov3-tiny",
      .data = options.data,
      .image_size = training_size(options.sizes),
      .classes = options.data == "synthetic" ? std::optional<int64_t>(20) : std::nullopt,
      .samples = options.samples.value_or(options.sizes.is_quick ? 64 : voc2012_training_pictures),
      .augment = "none",
      .loss = "published",
      .anchors = "published",
      .batch = options.sizes.batch.value_or(8),
      .seed = execution.seed,
      .weights_dtype = float_dtype(execution.weights_dtype),
      .on_note = print_note};
}

// Each step's loss.
std::vector<double> train_epoch(const nn::AnyModule& model, const Problem& problem, bool uses_fit,
                                Mode mode, const Recipe& recipe) {
  const nn::Adam adam(model.parameters(), yolo_learning_rate);
  const ScoreFunction loss = problem.loss(model);
  const int64_t batch = recipe.batch.value_or(1);
  if (uses_fit)
    return fit(model, adam, loss, *problem.data.training,
               {.mode = mode, .batch = batch, .seed = recipe.seed.value_or(0)})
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
  Loader loader(*problem.data.training, {.batch = batch, .seed = recipe.seed.value_or(0)});
  while (const std::optional<Sample> next = loader.next())
    losses.push_back(
        step(next->input.to(default_device()), next->target.to(default_device())).item<double>());
  return losses;
}

std::string time_training(const Problem& problem, const Recipe& recipe, bool is_quick,
                          Session session, Json& rows) {
  session.execution.data_format = "nhwc";
  Table table({"yolov3-tiny, one epoch", ">time", ">examples/s", ">first loss", ">last loss"});
  std::optional<double> first_loss;
  for (const std::string label : {"eager_fit", "fit", "eager_tape", "traced_tape"}) {
    note("an epoch of {}", label);
    const Mode mode = label.starts_with("eager") ? Mode::eager : Mode::graph;
    require_mode(mode);
    const nn::AnyModule model = problem.make_model();
    std::vector<double> losses;
    const double seconds = seconds_of(
        [&] { losses = train_epoch(model, problem, label.ends_with("fit"), mode, recipe); });
    first_loss = first_loss.value_or(losses[0]);
    if (!(std::abs((losses[0] / *first_loss) - 1) <=
          tolerance_for(float_dtype(session.execution.dtype))) ||
        !std::isfinite(losses.back()))
      fail("the losses of {} are not those of eager_fit, so no time is reported", label);
    const double rate = static_cast<double>(problem.data.training->size()) / seconds;
    const auto& settings = problem.description.settings;
    rows.emplace_back(settings_row(recipe.model, mode, session))
        .update({{"task", "train"},
                 {"label", label},
                 {"data", recipe.data},
                 {"batch", recipe.batch.value_or(1)},
                 {"image_size", settings.at("height") + "x" + settings.at("width")},
                 {"quick", is_quick},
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
                const YoloSuiteOptions& options, const Session& session) {
  const auto pace = [&](const std::string& name, Size2d size) {
    constexpr int64_t side = 160;
    const Pace own = pace_of(make_detector({name, "", side}, "", session.execution), side);
    const double scale = static_cast<double>(size.height * size.width) / (side * side);
    return Pace{own.infer_s * scale, own.train_s * scale};
  };
  Size2d all_sizes{1, 0};
  for (const Size2d size : inference_sizes(options.sizes))
    all_sizes.width += size.height * size.width;
  const auto calls = session.execution.modes_or({all_modes.begin(), all_modes.end()}).size() *
                     (session.timing.iters.value_or(options.sizes.is_quick ? 7 : 20) + 4);
  double seconds = 0;
  for (const std::string& name : models)
    seconds += pace(name, all_sizes).infer_s * static_cast<double>(calls);
  if (problem) {
    seconds += pace("yolov3-tiny", training_size(options.sizes)).train_s * 4 *
               static_cast<double>(problem->data.training->size());
  }
  return seconds;
}

}  // namespace

void yolo_suite(const YoloSuiteOptions& options, const Session& session) {
  const Recipe recipe = recipe_of(options, session.execution);
  const std::vector<std::string> models =
      options.choice.has_task(false) ? options.choice.models : std::vector<std::string>();
  std::optional<Problem> problem;
  if (options.choice.has_task(true)) {
    const DeviceScope data_on_host(cpu());
    problem = detail::named_problem(recipe, {.samples = options.samples});
  }
  announce(options.sizes, estimate(models, problem, options, session));

  Json rows = Json::array();
  std::vector<Study> studies;
  for (const std::string& name : models) {
    for (const Size2d size : inference_sizes(options.sizes)) {
      note("{} at {}x{}", name, size.height, size.width);
      Study& result =
          studies.emplace_back(time_inference(name, size, options.sizes.is_quick, session));
      for (const Json& row : rows_of(result))
        rows.emplace_back(row)["quick"] = options.sizes.is_quick;
      result.options.name += " " + size_text(size);
    }
  }
  std::string text = studies.empty() ? "" : timing_table(studies);
  if (problem)
    text += (text.empty() ? "" : "\n") +
            time_training(*problem, recipe, options.sizes.is_quick, session, rows);
  print_results(session, rows, text);
}

}  // namespace tandem::bench
