// 32 bits against 16, as in u39kun's deep-learning-benchmark, in both data formats.
#include <cmath>

#include "tandem/bench/commands.h"
#include "tandem/bench/rows.h"
#include "tandem/bench/study/internal/harness.h"
#include "tandem/bench/study/internal/statistics.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/suites/suite.h"
#include "tandem/bench/terminal.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

// Any smaller, and the last batch norms see so few values that their gradients overflow f16.
constexpr int64_t quick_side = 64;

// The flags of each run on one model. Within a task, the first is the baseline of the rest.
std::vector<Flags> settings_to_run(Flags flags) {
  const auto chosen = [&](const char* flag, const std::string& value,
                          std::vector<std::string> all) {
    return flags.given.contains(flag) ? std::vector{value} : std::move(all);
  };
  const auto tasks = chosen("--task", flags.task, {"infer", "train"});
  const auto formats = chosen("--data-format", flags.data_format, {"nchw", "nhwc"});
  const std::string narrow = flags.dtype == "bf16" ? "bf16" : "f16";
  flags.batch = flags.batch.value_or(flags.is_quick ? 2 : 16);
  flags.warmup = flags.warmup.value_or(flags.is_quick ? 3 : 20);
  flags.iters = flags.iters.value_or(flags.is_quick ? 3 : 20);
  std::vector<Flags> all;
  for (const std::string& task : tasks) {
    for (const std::string& dtype : {std::string("f32"), narrow}) {
      for (const std::string& format : formats) {
        Flags& one = all.emplace_back(flags);
        one.task = task;
        one.dtype = one.weights_dtype = dtype;
        one.data_format = format;
      }
    }
  }
  return all;
}

// Training is the gradient of the logits' sum, by the weights and the images, with no update.
Subject subject_of(const nn::AnyModule& model, Size2d image, const Flags& flags) {
  model.train(flags.trains());
  const Step step = [model, parameters = model.parameters(), trains = flags.trains(),
                     is_nhwc = flags.is_nhwc()](const TensorList& inputs) {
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
  const Tensor images = random_images(flags.batch.value_or(1), image, flags.is_nhwc(), flags.seed);
  return {step, {cast(images, float_dtype(flags.dtype))}};
}

Study time_one(const zoo::ModelInfo& info, const nn::AnyModule& model, Mode mode,
               const Flags& flags) {
  const Size2d image = image_size_for(info, flags, quick_side);
  const Autocast precision(flags.autocast());
  StudyOptions options;
  options.name = info.name;
  options.modes = {mode};
  options.profile = false;
  options.measure = {.warmup = flags.warmup, .samples = flags.iters};
  options.task = flags.task;
  options.batch = flags.batch.value_or(1);
  options.parameters = count_parameters(model.state());
  options.settings = settings_of(flags);
  options.settings["image_size"] = size_text(image);
  options.settings["label"] = flags.trains() ? "train" : "eval";
  return run_study(options,
                   subject_of(model.with_weights_dtype(float_dtype(flags.dtype)), image, flags));
}

// Calls 1, 2, 4 and so on, as multiples of the mean.
std::string warmup_curve(const Measurement& run, double mean) {
  std::string text = fmt::format("{:.1f}", run.first_call_s / mean);
  for (size_t call = 2; call - 2 < run.warmup_s.size(); call *= 2)
    text += fmt::format(" {:.2f}", run.warmup_s[call - 2] / mean);
  return text;
}

}  // namespace

void precision_suite(const Flags& flags) {
  const std::vector<Flags> settings = settings_to_run(flags);
  const std::vector<Mode> modes = flags.modes_or({Mode::eager});
  if (flags.dtype == "f32" && is_emulated(f16))
    warn("f16 is emulated: values are rounded to it, but the arithmetic is f32");
  const Autocast chosen_by_each_run(std::nullopt);
  std::vector<std::pair<const zoo::ModelInfo*, nn::AnyModule>> models;
  double seconds = 0;
  for (const std::string& name : flags.suite.models) {
    const zoo::ModelInfo& info = require_model(name);
    const Size2d image = image_size_for(info, flags, quick_side);
    const Pace pace =
        pace_of(models.emplace_back(&info, random_model(info, image, flags)).second, image);
    for (const Flags& one : settings) {
      const int64_t calls =
          std::ssize(modes) * (one.warmup.value_or(0) + one.iters.value_or(0) + 2);
      seconds += (one.trains() ? pace.train_s : pace.infer_s) *
                 static_cast<double>(calls * one.batch.value_or(1));
    }
  }
  announce(flags, seconds);

  Json rows = Json::array();
  Table table({"model", "mode", "work", "dtype", "format", ">mean", ">stddev", ">speed",
               ">logits differ", "calls 1, 2, 4... over the mean"});
  for (const auto& [info, model] : models) {
    for (const Mode mode : modes) {
      std::map<std::string, std::pair<double, Tensor>> baselines;
      for (const Flags& one : settings) {
        note("[{}/{}] {}, {}, {}, {}", rows.size() + 1,
             models.size() * modes.size() * settings.size(), info->name, one.task, one.dtype,
             one.data_format);
        const Study result = time_one(*info, model, mode, one);
        const Measurement& run = result.runs[0];
        const Summary summary = summarise(run.samples_s);
        const auto& [baseline_s, logits] =
            baselines.try_emplace(one.task, summary.mean, run.outputs[0]).first->second;
        const double difference = max_rel_error({run.outputs.data(), 1}, {&logits, 1});
        Json& row = rows.emplace_back(rows_of(result)[0]);
        row.update({{"quick", flags.is_quick},
                    {"speed_against_baseline", baseline_s / summary.mean},
                    {"logits_against_baseline", difference}});
        table.add({row["workload"], row["mode"], row["label"], one.dtype, one.data_format,
                   seconds_text(summary.mean), seconds_text(summary.stddev),
                   fmt::format("{:.2f}x", baseline_s / summary.mean),
                   fmt::format("{:.1g}", difference), warmup_curve(run, summary.mean)});
      }
    }
  }
  print_results(flags, rows, table.text());
}

}  // namespace tandem::bench
