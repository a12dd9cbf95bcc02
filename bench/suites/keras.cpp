#include "tandem/bench/suites/keras.h"

#include <numeric>

#include "tandem/bench/study/internal/runnable.h"
#include "tandem/bench/study/internal/table.h"
#include "tandem/bench/suites/suite.h"
#include "tandem/bench/support/processes.h"
#include "tandem/bench/support/rows.h"
#include "tandem/bench/support/terminal.h"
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

Sizes sizes_of(const KerasSuiteOptions& options, const Session& session) {
  const int64_t batch =
      options.sizes.batch.value_or(options.sizes.is_quick ? 2 * session.ranks() : 32);
  const auto images = [&](std::optional<int64_t> own, int64_t usual, int64_t quick_steps) {
    return own.value_or(
        options.images.value_or(options.sizes.is_quick ? quick_steps * batch : usual));
  };
  return {batch, options.epochs, images(options.train_images, 1000, 3),
          images(options.eval_images, 50, 1)};
}

// By default it takes a GPU if there is one. For several, it starts again as that many ranks.
Device device_for(const KerasSuiteOptions& options, const Session& session) {
  const std::optional<int> asked = options.gpus;
  if (session.given.contains("--device") || asked == 0) return default_device();
  int found = 0;
  try {
    if (session.ranks() > 1 && asked) return cuda(session.own_gpu());
    for (; asked == -1 || found < asked.value_or(1); ++found) cuda(found);
  } catch (const Error& error) {
    if (asked > found) {
      warn(fmt::format("--num_gpus is {}, but this runs on {}: {}", asked.value_or(1),
                       found == 0 ? "the CPU" : std::to_string(found), error.what()));
    }
  }
  if (found > 1) start_ranks(found, session.arguments);
  return found == 0 ? cpu() : cuda(session.own_gpu());
}

void check_flags(const KerasSuiteOptions& options, const Session& session) {
  if (options.model.empty() && !options.sizes.is_quick) throw UsageError("--model is required");
  if (!options.is_synthetic)
    throw UsageError("this benchmark has only synthetic data; leave --use_synthetic_data on");
  if (session.given.contains("--device") && options.gpus.value_or(0) != 0 && options.gpus != 1)
    throw UsageError("give --device or --num_gpus, not both");
  if (options.is_eager && options.distributes) throw UsageError("--eager excludes --dist_strat");
  if (options.is_eager && !session.execution.modes.empty())
    throw UsageError("give --eager or --mode, not both");
  if (options.logger == "BenchmarkFileLogger" && options.log_dir.empty())
    throw UsageError("BenchmarkFileLogger needs --benchmark_log_dir");
}

std::shared_ptr<ScalarWriter> open_logs(const zoo::ModelInfo& info, const Sizes& sizes,
                                        const KerasSuiteOptions& options, const Session& session) {
  if (options.log_dir.empty() || !session.is_first_rank()) return std::make_shared<ConsoleLog>();
  write_run_log(options.log_dir, {std::string(info.name),
                                  "ImageNet_Synthetic",
                                  {{"batch_size", sizes.batch},
                                   {"num_eval_images", sizes.eval_images},
                                   {"num_train_images", sizes.train_images},
                                   {"synthetic_data", true},
                                   {"train_epochs", sizes.epochs}},
                                  options.test_id});
  return std::make_shared<MetricLogWriter>(options.log_dir);
}

FitResult train(const nn::AnyModule& model, const Zeros& data, FitOptions options,
                const std::shared_ptr<ScalarWriter>& log,
                const std::vector<std::string>& callbacks) {
  require_mode(options.mode);
  options.metrics["accuracy"] = [](const Tensor& logits, const Tensor& labels) {
    return accuracy(logits, argmax(labels, -1));
  };
  for (const std::string& name : std::set(callbacks.begin(), callbacks.end())) {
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

void keras_suite(const KerasSuiteOptions& options, const Session& given) {
  check_flags(options, given);
  const DeviceScope placement(device_for(options, given));
  Session session = given;
  if (!session.given.contains("--device"))
    session.execution.device = default_device().is_cpu() ? "cpu" : "cuda";
  if (!session.given.contains("--data-format")) session.execution.data_format = "nhwc";
  const zoo::ModelInfo& info = require_model(options.model.empty() ? "mobilenet" : options.model);
  if (!info.is_classifier() || info.size.channels != 3)
    throw UsageError(
        fmt::format("{} is no classifier of photos; choose one such as resnet50", info.name));
  const Sizes sizes = sizes_of(options, session);
  const Size2d image = image_size_for(info, options.sizes, quick_side);
  const Zeros data(sizes.train_images, sizes.batch, image, info.size.classes,
                   session.execution.is_nhwc());
  const Zeros held_out(sizes.eval_images, sizes.batch, image, info.size.classes,
                       session.execution.is_nhwc());
  const std::shared_ptr<ScalarWriter> log = open_logs(info, sizes, options, session);
  const std::vector<Mode> modes =
      session.execution.modes_or({options.is_eager ? Mode::eager : Mode::graph});
  const nn::AnyModule model = random_model(info, image, session.execution);
  const Pace pace = pace_of(model, image);
  announce(options.sizes, static_cast<double>(sizes.epochs * std::ssize(modes)) *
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
                                    .autocast = session.execution.autocast(),
                                    .validation = &held_out,
                                    .communicator = session.communicator},
                                   log, options.callbacks);
    const double rate = static_cast<double>(result.examples) /
                        std::accumulate(result.epoch_s.begin(), result.epoch_s.end(), 0.0);
    rows.emplace_back(settings_row(std::string(info.name), mode, session))
        .update({{"task", "train"},
                 {"batch", sizes.batch},
                 {"image_size", size_text(image)},
                 {"ranks", session.ranks()},
                 {"bytes_sent", result.bytes_sent},
                 {"quick", options.sizes.is_quick},
                 {"parameters", detail::count_parameters(model.state())},
                 {"steps", result.steps},
                 {"wall_s", result.wall_s},
                 {"epoch_s", result.epoch_s},
                 {"items_per_s", rate},
                 {"step_losses", result.step_losses}});
    table.add({std::string(info.name), to_string(mode), count_text(sizes.batch),
               count_text(result.steps), seconds_text(result.epoch_s.front()),
               seconds_text(result.epoch_s.back()), fmt::format("{:.1f}", rate)});
  }
  print_results(session, rows, table.text());
}

}  // namespace tandem::bench
