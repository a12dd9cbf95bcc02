#include "tandem/bench/suites/precision.h"

#include <cmath>

#include "tandem/bench/study/internal/harness.h"
#include "tandem/bench/study/internal/statistics.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/suites/suite.h"
#include "tandem/bench/support/rows.h"
#include "tandem/bench/support/terminal.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

// Any smaller, and the last batch norms see so few values that their gradients overflow f16.
constexpr int64_t quick_precision_side = 64;

// One run on one model.
struct PrecisionCase {
  std::string task;
  int64_t batch;
  Session session;

  bool trains() const { return task == "train"; }
};

// Within a task, the first is the baseline of the rest.
std::vector<PrecisionCase> cases_to_run(const PrecisionSuiteOptions& options, Session session) {
  const bool is_quick = options.sizes.is_quick;
  Execution& execution = session.execution;
  const std::vector<std::string> formats = session.given.contains("--data-format")
                                               ? std::vector{execution.data_format}
                                               : std::vector<std::string>{"nchw", "nhwc"};
  const std::string narrow = execution.dtype == "bf16" ? "bf16" : "f16";
  session.timing.warmup = session.timing.warmup.value_or(is_quick ? 3 : 20);
  session.timing.iters = session.timing.iters.value_or(is_quick ? 3 : 20);
  std::vector<PrecisionCase> cases;
  for (const bool trains : {false, true}) {
    if (!options.choice.has_task(trains)) continue;
    for (const std::string& dtype : {std::string("f32"), narrow}) {
      for (const std::string& format : formats) {
        execution.dtype = execution.weights_dtype = dtype;
        execution.data_format = format;
        cases.push_back(
            {trains ? "train" : "infer", options.sizes.batch.value_or(is_quick ? 2 : 16), session});
      }
    }
  }
  return cases;
}

// Training is the gradient of the logits' sum, by the weights and the images, with no update.
Subject subject_of(const nn::AnyModule& model, Size2d image, const PrecisionCase& one) {
  const Execution& execution = one.session.execution;
  model.train(one.trains());
  const Step step = [model, parameters = model.parameters(), trains = one.trains(),
                     is_nhwc = execution.is_nhwc()](const TensorList& inputs) {
    if (!trains) return TensorList{call_model(model, inputs[0], is_nhwc)};
    Tape tape;
    tape.watch(inputs[0]);
    const Tensor logits = call_model(model, inputs[0], is_nhwc);
    PoolVector<GradientSource> sources(parameters.begin(), parameters.end());
    sources.emplace_back(inputs[0]);
    TensorList results = tape.gradient(sum(logits), sources);
    results.insert(results.begin(), logits);
    return results;
  };
  const Tensor images = random_images(one.batch, image, execution.is_nhwc(), execution.seed);
  return {step, {cast(images, float_dtype(execution.dtype))}};
}

Study time_one(const zoo::ModelInfo& info, const nn::AnyModule& model, Size2d image, Mode mode,
               const PrecisionCase& one) {
  const Execution& execution = one.session.execution;
  const Autocast precision(execution.autocast());
  StudyOptions options;
  options.name = info.name;
  options.modes = {mode};
  options.profile = false;
  options.measure = {.warmup = one.session.timing.warmup, .samples = one.session.timing.iters};
  options.task = one.task;
  options.batch = one.batch;
  options.parameters = detail::count_parameters(model.state());
  options.settings = settings_of(one.session);
  options.settings["image_size"] = size_text(image);
  options.settings["label"] = one.trains() ? "train" : "eval";
  return run_study(options,
                   subject_of(model.with_weights_dtype(float_dtype(execution.dtype)), image, one));
}

// Calls 1, 2, 4 and so on, as multiples of the mean.
std::string warmup_curve(const Measurement& run, double mean) {
  std::string text = fmt::format("{:.1f}", run.first_call_s / mean);
  for (size_t call = 2; call - 2 < run.warmup_s.size(); call *= 2)
    text += fmt::format(" {:.2f}", run.warmup_s[call - 2] / mean);
  return text;
}

}  // namespace

void precision_suite(const PrecisionSuiteOptions& options, const Session& session) {
  const std::vector<PrecisionCase> cases = cases_to_run(options, session);
  const std::vector<Mode> modes = session.execution.modes_or({Mode::eager});
  if (session.execution.dtype == "f32" && is_emulated(f16))
    warn("f16 is emulated: values are rounded to it, but the arithmetic is f32");
  const Autocast chosen_by_each_run(std::nullopt);
  std::vector<std::pair<const zoo::ModelInfo*, nn::AnyModule>> models;
  double seconds = 0;
  for (const std::string& name : options.choice.models) {
    const zoo::ModelInfo& info = require_model(name);
    const Size2d image = image_size_for(info, options.sizes, quick_precision_side);
    const Pace pace = pace_of(
        models.emplace_back(&info, random_model(info, image, session.execution)).second, image);
    for (const PrecisionCase& one : cases) {
      const int64_t calls = std::ssize(modes) * (one.session.timing.warmup.value_or(0) +
                                                 one.session.timing.iters.value_or(0) + 2);
      seconds +=
          (one.trains() ? pace.train_s : pace.infer_s) * static_cast<double>(calls * one.batch);
    }
  }
  announce(options.sizes, seconds);

  Json rows = Json::array();
  Table table({"model", "mode", "work", "dtype", "format", ">mean", ">stddev", ">speed",
               ">logits differ", "calls 1, 2, 4... over the mean"});
  for (const auto& [info, model] : models) {
    for (const Mode mode : modes) {
      std::map<std::string, std::pair<double, Tensor>> baselines;
      for (const PrecisionCase& one : cases) {
        const Execution& execution = one.session.execution;
        note("[{}/{}] {}, {}, {}, {}", rows.size() + 1, models.size() * modes.size() * cases.size(),
             info->name, one.task, execution.dtype, execution.data_format);
        const Study result = time_one(
            *info, model, image_size_for(*info, options.sizes, quick_precision_side), mode, one);
        const Measurement& run = result.runs[0];
        const Summary summary = summarise(run.samples_s);
        const auto& [baseline_s, logits] =
            baselines.try_emplace(one.task, summary.mean, run.outputs[0]).first->second;
        const double difference = max_rel_error({run.outputs.data(), 1}, {&logits, 1});
        Json& row = rows.emplace_back(rows_of(result)[0]);
        row.update({{"quick", options.sizes.is_quick},
                    {"speed_against_baseline", baseline_s / summary.mean},
                    {"logits_against_baseline", difference}});
        table.add({row["workload"], row["mode"], row["label"], execution.dtype,
                   execution.data_format, seconds_text(summary.mean), seconds_text(summary.stddev),
                   fmt::format("{:.2f}x", baseline_s / summary.mean),
                   fmt::format("{:.1g}", difference), warmup_curve(run, summary.mean)});
      }
    }
  }
  print_results(session, rows, table.text());
}

}  // namespace tandem::bench
