// The Keras application benchmark of TensorFlow's official models: `fit` on zeros.
#include <numeric>

#include "tandem/bench/commands.h"
#include "tandem/bench/processes.h"
#include "tandem/bench/rows.h"
#include "tandem/bench/study/internal/runnable.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/suites/suite.h"
#include "tandem/bench/terminal.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/rounding.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

constexpr int64_t quick_side = 96;
constexpr double learning_rate = 1e-3;

// Whole batches, as from a dataset that repeats.
class Zeros final : public Dataset {
 public:
  Zeros(int64_t images, int64_t batch, Size2d image, int64_t classes, bool is_nhwc)
      : size_(ceil_div(images, batch) * batch) {
    const DeviceScope on_host(cpu());
    const Tensor pixels = zeros({batch, 3, image.height, image.width});
    batch_ = {is_nhwc ? with_memory_order(pixels, {0, 2, 3, 1}) : pixels, zeros({batch, classes})};
  }
  int64_t size() const override { return size_; }
  Sample sample(int64_t /*index*/, const Generator& /*random*/) const override {
    return {squeeze(slice(batch_.input, 0, 0, 1), 0), squeeze(slice(batch_.target, 0, 0, 1), 0)};
  }
  Sample batch(std::span<const int64_t> indices, uint64_t /*seed*/) const override {
    return {slice(batch_.input, 0, 0, std::ssize(indices)),
            slice(batch_.target, 0, 0, std::ssize(indices))};
  }

 private:
  int64_t size_;
  Sample batch_;
};

class ConsoleLog final : public ScalarWriter {
 public:
  void scalar(const std::string& name, double value, int64_t step) override {
    note("step {}: {} = {:.6g}", step, name, value);
  }
};

struct Sizes {
  int64_t batch, epochs, train_images, eval_images;
};

Sizes sizes_of(const Flags& flags) {
  const KerasFlags& keras = flags.keras;
  const int64_t batch = flags.batch.value_or(flags.is_quick ? 2 * flags.ranks() : 32);
  const auto images = [&](std::optional<int64_t> own, int64_t usual, int64_t quick_steps) {
    return own.value_or(keras.images.value_or(flags.is_quick ? quick_steps * batch : usual));
  };
  return {batch, keras.epochs, images(keras.train_images, 1000, 3),
          images(keras.eval_images, 50, 1)};
}

// By default it takes a GPU if there is one. For several, it starts again as that many ranks.
Device device_for(const Flags& flags) {
  const std::optional<int> asked = flags.keras.gpus;
  if (flags.given.contains("--device") || asked == 0) return default_device();
  int found = 0;
  try {
    if (flags.ranks() > 1 && asked) return cuda(flags.own_gpu());
    for (; asked == -1 || found < asked.value_or(1); ++found) cuda(found);
  } catch (const Error& error) {
    if (asked > found) {
      warn(fmt::format("--num_gpus is {}, but this runs on {}: {}", asked.value_or(1),
                       found == 0 ? "the CPU" : std::to_string(found), error.what()));
    }
  }
  if (found > 1) start_ranks(found, flags.arguments);
  return found == 0 ? cpu() : cuda(flags.own_gpu());
}

void check_flags(const Flags& flags) {
  const KerasFlags& keras = flags.keras;
  if (flags.workload.empty() && !flags.is_quick) throw UsageError("--model is required");
  if (!keras.is_synthetic)
    throw UsageError("this benchmark has only synthetic data; leave --use_synthetic_data on");
  if (flags.given.contains("--device") && keras.gpus.value_or(0) != 0 && keras.gpus != 1)
    throw UsageError("give --device or --num_gpus, not both");
  if (keras.is_eager && keras.distributes) throw UsageError("--eager excludes --dist_strat");
  if (keras.is_eager && !flags.modes.empty()) throw UsageError("give --eager or --mode, not both");
  if (keras.logger == "BenchmarkFileLogger" && keras.log_dir.empty())
    throw UsageError("BenchmarkFileLogger needs --benchmark_log_dir");
}

std::shared_ptr<ScalarWriter> open_logs(const zoo::ModelInfo& info, const Sizes& sizes,
                                        const Flags& flags) {
  const KerasFlags& keras = flags.keras;
  if (keras.log_dir.empty() || !flags.is_first_rank()) return std::make_shared<ConsoleLog>();
  write_run_log(keras.log_dir, {std::string(info.name),
                                "ImageNet_Synthetic",
                                {{"batch_size", sizes.batch},
                                 {"num_eval_images", sizes.eval_images},
                                 {"num_train_images", sizes.train_images},
                                 {"synthetic_data", true},
                                 {"train_epochs", sizes.epochs}},
                                keras.test_id});
  return std::make_shared<MetricLogWriter>(keras.log_dir);
}

FitResult train(const nn::AnyModule& model, const Zeros& data, FitOptions options,
                const std::shared_ptr<ScalarWriter>& log, const Flags& flags) {
  require_mode(options.mode);
  options.metrics["accuracy"] = [](const Tensor& logits, const Tensor& labels) {
    return accuracy(logits, argmax(labels, -1));
  };
  for (const std::string& name :
       std::set(flags.keras.callbacks.begin(), flags.keras.callbacks.end())) {
    if (name == "ExamplesPerSecondCallback")
      options.callbacks.push_back(std::make_shared<ExamplesPerSecond>(log));
    if (name == "LoggingMetricCallback")
      options.callbacks.push_back(std::make_shared<LogMetrics>(log));
  }
  FitResult result =
      fit(model, nn::SGD(model.parameters(), learning_rate), soft_cross_entropy, data, options);
  if (std::ranges::count(result.step_losses, 0.0) != result.steps)
    fail("labels of zeros gave a loss other than 0, so no time is reported");
  int64_t step = 0;
  for (const Scores& scores : result.epochs) {
    step += data.size() / options.batch;
    for (const std::string name : {"accuracy", "loss"})
      log->scalar(name, scores.at("val_" + name), step);
  }
  return result;
}

}  // namespace

void keras_suite(const Flags& given) {
  check_flags(given);
  const DeviceScope placement(device_for(given));
  Flags flags = given;
  if (!flags.given.contains("--device")) flags.device = default_device().is_cpu() ? "cpu" : "cuda";
  if (!flags.given.contains("--data-format")) flags.data_format = "nhwc";
  const zoo::ModelInfo& info = require_model(flags.workload.empty() ? "mobilenet" : flags.workload);
  if (!info.is_classifier() || info.size.channels != 3)
    throw UsageError(
        fmt::format("{} is no classifier of photos; choose one such as resnet50", info.name));
  const Sizes sizes = sizes_of(flags);
  const Size2d image = image_size_for(info, flags, quick_side);
  const Zeros data(sizes.train_images, sizes.batch, image, info.size.classes, flags.is_nhwc());
  const Zeros held_out(sizes.eval_images, sizes.batch, image, info.size.classes, flags.is_nhwc());
  const std::shared_ptr<ScalarWriter> log = open_logs(info, sizes, flags);
  const std::vector<Mode> modes =
      flags.modes_or({flags.keras.is_eager ? Mode::eager : Mode::graph});
  const nn::AnyModule model = random_model(info, image, flags);
  const Pace pace = pace_of(model, image);
  announce(flags, static_cast<double>(sizes.epochs * std::ssize(modes)) *
                      ((pace.train_s * static_cast<double>(data.size())) +
                       (pace.infer_s * static_cast<double>(held_out.size()))));

  Json rows = Json::array();
  Table table({"model", "mode", ">batch", ">steps", ">first epoch", ">last epoch", ">examples/s"});
  for (const Mode mode : modes) {
    const FitResult result = train(model.clone(), data,
                                   {.mode = mode,
                                    .batch = sizes.batch,
                                    .epochs = sizes.epochs,
                                    .shuffle = false,
                                    .autocast = flags.autocast(),
                                    .validation = &held_out,
                                    .communicator = flags.communicator},
                                   log, flags);
    const double rate = static_cast<double>(result.examples) /
                        std::accumulate(result.epoch_s.begin(), result.epoch_s.end(), 0.0);
    rows.emplace_back(settings_row(std::string(info.name), mode, flags))
        .update({{"task", "train"},
                 {"batch", sizes.batch},
                 {"image_size", size_text(image)},
                 {"ranks", flags.ranks()},
                 {"bytes_sent", result.bytes_sent},
                 {"quick", flags.is_quick},
                 {"parameters", count_parameters(model.state())},
                 {"steps", result.steps},
                 {"wall_s", result.wall_s},
                 {"epoch_s", result.epoch_s},
                 {"items_per_s", rate},
                 {"step_losses", result.step_losses}});
    table.add({std::string(info.name), to_string(mode), count_text(sizes.batch),
               count_text(result.steps), seconds_text(result.epoch_s.front()),
               seconds_text(result.epoch_s.back()), fmt::format("{:.1f}", rate)});
  }
  print_results(flags, rows, table.text());
}

}  // namespace tandem::bench
