#include <map>

#include "tandem/bench/cli/command_flags.h"
#include "tandem/bench/support/terminal.h"

namespace tandem::bench {
namespace {

void add_suite_flags(CLI::App& command, SuiteSizes& sizes, Session& session) {
  command.add_flag("--quick", sizes.is_quick, "Small sizes, which end within two minutes");
  add_batch_flags(command, sizes.batch, session);
  add_image_size_flag(command, sizes.image_size);
}

// For the suites that time iterations of each of `models`.
void add_iterating_suite_flags(CLI::App& command, SuiteSizes& sizes, SuiteChoice& choice,
                               Session& session, const std::vector<std::string>& models) {
  command.preparse_callback([&choice, models](size_t) { choice.models = models; });
  command.add_option("--model", choice.models, "Only these, with commas")
      ->delimiter(',')
      ->transform(one_of(models));
  command.add_option("--task", choice.task, "Only this one")->transform(one_of({"infer", "train"}));
  add_suite_flags(command, sizes, session);
  add_timing_flags(command, session);
  command.get_option("--warmup")->description("By default, as published");
  command.get_option("--iters")->description("By default, as published");
  for (const char* flag : {"--feed", "--weights-dtype"})
    command.remove_option(command.get_option(flag));
}

}  // namespace

void define_eager_suite(CLI::App& command, EagerSuiteOptions& options, Session& session) {
  add_iterating_suite_flags(command, options.sizes, options.choice, session,
                            {"resnet50", "densenet"});
  command.add_option("--label", options.labels, "Only these, such as eager_train, with commas")
      ->delimiter(',');
}

void define_precision_suite(CLI::App& command, PrecisionSuiteOptions& options, Session& session) {
  add_iterating_suite_flags(command, options.sizes, options.choice, session,
                            {"vgg16", "resnet152", "densenet161"});
  command.get_option("--dtype")
      ->description("What f32 is set against; by default, f16")
      ->check(one_of({"f16", "bf16"}));
}

// With the original's names, which take --name=value, and for a bool --name and --noname too.
void define_keras_suite(CLI::App& command, KerasSuiteOptions& options, Session& session) {
  const auto count = [&](const char* name, auto& value, const char* help) {
    command.add_option(name, value, help)->check(CLI::Range(int64_t{1}, int64_t{1} << 31));
  };
  const auto boolean = [&](const std::string& name, bool& value, const char* help) {
    command.add_option("--" + name, value, help)->expected(0, 1)->default_str("true");
    command.add_flag_callback("--no" + name, [&value] { value = false; })->group("");
  };
  command.add_option("--model", options.model,
                     "Such as resnet50; with --quick, mobilenet by default");
  boolean("eager", options.is_eager, "Train op by op, not as a graph");
  count("--batch_size", options.sizes.batch, "By default, 32");
  count("--train_epochs", options.epochs, "By default, 2");
  count("--num_images", options.images, "Both of the next two");
  count("--num_train_images", options.train_images, "By default, 1000");
  count("--num_eval_images", options.eval_images, "By default, 50");
  command
      .add_option("--num_gpus", options.gpus,
                  "One rank for each; by default 1 if there is one, else 0; -1 for all")
      ->check(CLI::Range(-1, 1 << 20));
  command.add_option("--callbacks", options.callbacks, "With commas; by default, both")
      ->delimiter(',')
      ->transform(one_of({"ExamplesPerSecondCallback", "LoggingMetricCallback", "none"}));
  boolean("use_synthetic_data", options.is_synthetic, "It must stay true");
  boolean("dist_strat", options.distributes, "Changes nothing, but excludes --eager");
  command.add_option("--benchmark_log_dir", options.log_dir,
                     "For metric.log and benchmark_run.log");
  command.add_option("--benchmark_logger_type", options.logger, "The folder alone selects files")
      ->transform(one_of({"BaseBenchmarkLogger", "BenchmarkFileLogger"}));
  command.add_option("--benchmark_test_id", options.test_id, "For benchmark_run.log");
  for (const std::string name :
       {"--data_format", "--loss_scale", "--data_dir", "--model_dir",
        "--inter_op_parallelism_threads", "--intra_op_parallelism_threads"}) {
    const auto ignore = [name](const std::string&) {
      note("bench: warning: {} is ignored, as in the original", name);
    };
    command.add_option_function<std::string>(name, ignore)->group("");
  }
  add_suite_flags(command, options.sizes, session);
  add_execution_flags(command, session);
  command.get_option("--dtype")->transform(
      [](const std::string& name) { return name.starts_with("fp") ? "f" + name.substr(2) : name; });
  command.remove_option(command.get_option("--weights-dtype"));
}

std::string with_usual_spelling(const std::string& word) {
  if (word == "--callbacks=" || word == "--data_dir=" || word == "--model_dir=")
    return word + "none";
  if (word.size() < 3 || word[0] != '-' || std::isalpha(static_cast<unsigned char>(word[1])) == 0)
    return word;
  const std::map<std::string, std::string> long_names{{"-bs", "-batch_size"},
                                                      {"-te", "-train_epochs"},
                                                      {"-ng", "-num_gpus"},
                                                      {"-synth", "-use_synthetic_data"},
                                                      {"-bld", "-benchmark_log_dir"}};
  const std::string name = word.substr(0, word.find('='));
  return "-" + (long_names.contains(name) ? long_names.at(name) : name) + word.substr(name.size());
}

void define_yolo_suite(CLI::App& command, YoloSuiteOptions& options, Session& session) {
  add_iterating_suite_flags(command, options.sizes, options.choice, session,
                            {"yolov3", "yolov3-tiny"});
  command.add_option("--data", options.data, "A VOC folder to train on; by default, synthetic");
  command
      .add_option("--samples", options.samples,
                  "In a synthetic epoch; by default 5717, as in VOC2012")
      ->check(CLI::Range(int64_t{2}, int64_t{1} << 31));
}

}  // namespace tandem::bench
