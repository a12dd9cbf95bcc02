#include "tandem/bench/cli/command_line.h"

#include <map>
#include <sstream>

#include "tandem/bench/cli/shared_flags.h"
#include "tandem/bench/commands/classify.h"
#include "tandem/bench/commands/compare.h"
#include "tandem/bench/commands/detect.h"
#include "tandem/bench/commands/diff.h"
#include "tandem/bench/commands/dispatch.h"
#include "tandem/bench/commands/dqn.h"
#include "tandem/bench/commands/export.h"
#include "tandem/bench/commands/fit.h"
#include "tandem/bench/commands/generate.h"
#include "tandem/bench/commands/list.h"
#include "tandem/bench/commands/profile.h"
#include "tandem/bench/commands/report.h"
#include "tandem/bench/commands/run.h"
#include "tandem/bench/commands/tour.h"
#include "tandem/bench/suites/eager.h"
#include "tandem/bench/suites/keras.h"
#include "tandem/bench/suites/precision.h"
#include "tandem/bench/suites/yolo.h"
#include "tandem/bench/support/terminal.h"
#include "tandem/models/io/internal/numbers.h"
#include "tandem/models/recipes/internal/settings.h"
#include "tandem/models/zoo/internal/limits.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/settings.h"

namespace tandem::bench {
namespace {

std::string checked_loss_scale(std::string text) {
  text = CLI::detail::to_lower(text);
  if (detail::is_loss_scale(text)) return text;
  throw CLI::ValidationError(text +
                             " is not none, dynamic, NUMBER or dynamic:NUMBER, with a finite "
                             "number of 2^-64 to 2^64 and no comma");
}

// How many there must be depends on the model.
void add_anchors_flag(CLI::App& command, std::string& anchors, const char* help) {
  command.add_option("--anchors", anchors, help)->check([](std::string text) -> std::string {
    if (text == "fitted" || text == "published") return "";
    std::ranges::replace(text, ',', ' ');
    std::istringstream words(text);
    for (std::string word; words >> word;) {
      if (detail::parse_number<float>(word).value_or(0) <= 0)
        return word + " is not a size above 0, with no NaN or infinity";
    }
    return "";
  });
}

void define_run(CLI::App& command, RunOptions& options, Session& session) {
  add_workload_flags(command, options.workload, session);
  add_overwrite_flag(command, options.overwrites);
  command.add_option("--save-case", options.save_case,
                     "A safetensors file for the weights, the inputs and the outputs");
  command
      .add_option("--output", options.outputs,
                  "An .npy file for each output wanted, in order or as NAME=FILE")
      ->allow_extra_args(false);
  command.add_option("--dump-graph", options.dump_graph,
                     "A folder for the graph after each pass, as text and Graphviz");
}

void define_profile(CLI::App& command, ProfileOptions& options, Session& session) {
  add_workload_flags(command, options.workload, session);
  add_overwrite_flag(command, options.overwrites);
  command.remove_option(command.get_option("--mode"));
  command.add_option("--trace", options.trace,
                     "A JSON file of one iteration's events, for Perfetto");
}

void define_dispatch(CLI::App& command, DispatchOptions& options, Session& session) {
  command
      .add_option("ops", options.ops, "Names with commas, or all; by default, a few of each kind")
      ->delimiter(',');
  command.add_option("--elements", options.elements, "Sizes, with commas")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(1, 1 << 24));
  command.add_option("--iters", session.timing.iters, "Repetitions of each timing")
      ->check(CLI::Range(1, 1000));
  add_execution_flags(command, session);
  command.get_option("--dtype")->check(one_of({"f32"}));
  command.remove_option(command.get_option("--weights-dtype"));
}

void define_fit(CLI::App& command, FitCommandOptions& options, Session& session) {
  Recipe& recipe = options.recipe;
  const auto count = [&](const char* name, auto& value, int64_t least, const char* help) {
    command.add_option(name, value, help)->check(CLI::Range(least, int64_t{1} << 31));
  };
  const auto real = [&](const char* name, auto& value, double most, const char* help) {
    command.add_option(name, value, help)->check(from_zero_to(most));
  };
  command
      .add_option("model", recipe.model, "A zoo model from `bench list`, gpt-tiny, or an ONNX file")
      ->required();
  add_dim_flag(command, recipe.dims);
  command
      .add_option("--data", recipe.data,
                  "synthetic; a folder of IDX files, of class folders or of VOC annotations; for "
                  "gpt-tiny, a text")
      ->required();
  count("--epochs", recipe.epochs, 0, "In all; by default 3, unless --steps is given");
  count("--steps", recipe.steps, 0, "In all, those before a --resume included");
  command.add_option("--optimizer", recipe.optimizer, "By default, adam")
      ->transform(one_of({"sgd", "adam", "adamw"}));
  real("--lr", recipe.learning_rate, 1e38,
       "By default 0.001, or 0.01 for sgd; a tenth of that to fine-tune");
  command
      .add_option("--schedule", recipe.schedule,
                  "By default linear, to 0; with only --steps, constant")
      ->transform(one_of({"constant", "linear", "cosine"}));
  count("--warmup-steps", recipe.warmup_steps, 0, "Steps over which the rate first rises");
  real("--head-lr", recipe.head_learning_rate, 1e38,
       "Of the last layer; if that is new, 100 times the default --lr");
  real("--momentum", recipe.momentum, 1, "Of sgd; by default 0");
  real("--weight-decay", recipe.weight_decay, 1e38, "By default 0, or 0.01 for adamw");
  real("--clip-norm", recipe.clip_norm, 1e38, "The largest norm of all gradients together");
  count("--accumulate", recipe.accumulate, 1, "Batches in each step");
  command
      .add_option("--loss-scale", recipe.loss_scale,
                  "none, a number, dynamic or dynamic:NUMBER; by default dynamic for f16")
      ->transform(checked_loss_scale);
  command.add_option(
      "--freeze", recipe.freeze,
      "none, norms, backbone, or layers' names, with commas; with a new last layer, norms");
  command
      .add_option("--augment", recipe.augment,
                  "With commas: flip, shift; for a detector also vflip, scale, color, or none")
      ->transform([](const std::string& list) {
        const auto is_known = one_of({"flip", "vflip", "scale", "shift", "color", "none"});
        for (std::string name : CLI::detail::split(list, ',')) {
          if (const std::string problem = is_known(name); !problem.empty())
            throw CLI::ValidationError(problem);
        }
        return CLI::detail::to_lower(list);
      });
  command.add_option("--loss", recipe.loss, "A detector's; by default, standard")
      ->transform(one_of({"standard", "published"}));
  add_anchors_flag(command, recipe.anchors, "A detector's: fitted, published, or W,H,W,H,...");
  command.add_option("--labels", recipe.labels, "A detector's classes, one on each line");
  count("--patience", recipe.patience, 1, "Stop after this many epochs with no lower loss");
  command
      .add_option("--classes", recipe.classes, "Of IDX labels (10) or synthetic ones (the model's)")
      ->check(CLI::Range(int64_t{1}, zoo::max_classes));
  command.add_option("--samples", recipe.samples, "In a synthetic epoch; by default 1024")
      ->check(CLI::Range(1, 1 << 24));
  real("--validation-split", recipe.validation_split, 1,
       "The fraction to hold out, if the data has none held out");
  command.add_option("--workers", recipe.workers, "Threads that load ahead; by default 1")
      ->check(CLI::Range(0, max_threads));
  command.add_option("--log-dir", recipe.log_dir, "A folder for TensorBoard events and JSON logs");
  command.add_option("--checkpoint", recipe.checkpoint,
                     "Written each minute, each epoch and at the end");
  add_overwrite_flag(command, options.overwrites);
  count("--checkpoint-every", recipe.checkpoint_every, 1,
        "Also write it after every this many steps");
  command
      .add_option_function<std::string>(
          "--resume",
          [&recipe](const std::string& path) {
            recipe.resume = true;
            recipe.resume_from = path;
          },
          "Continue from --checkpoint, or from this file")
      ->expected(0, 1);
  command
      .add_option("--reduce-dtype", options.reduce_dtype,
                  "Under mpiexec, the type that gradients are sent in")
      ->transform(one_of({"f32", "bf16", "f16"}));
  command.add_flag("--check-nans", recipe.check_nans,
                   "Stop at the first op that gives a NaN; slow");
  add_batch_flags(command, recipe.batch, session);
  add_image_size_flag(command, recipe.image_size);
  add_weights_flag(command, recipe.weights);
  add_execution_flags(command, session);
}

void define_dqn(CLI::App& command, DqnOptions& options, Session& session) {
  command.add_option("--env", options.environment, "Where to learn")
      ->transform(one_of({"gridworld", "cartpole"}));
  command
      .add_option("--episodes", options.episodes, "By default 5000, or at most 1000 for cartpole")
      ->check(CLI::Range(1, max_iterations));
  command.add_flag("--sliced", options.is_sliced, "Pick Q-values row by row, as dqn-sliced does");
  add_batch_flags(command, options.batch, session);
  add_trace_scope_flag(command, options.trace_scope);
  add_execution_flags(command, session);
}

void define_list(CLI::App& command, ListOptions& options, Session& session) {
  command.add_option("model", options.model, "List the Variables of this model or ONNX file");
  add_output_flags(command, session);
}

void define_export(CLI::App& command, ExportOptions& options, Session& session) {
  command.add_option("model", options.model.name, "A name from `bench list`, or an ONNX file")
      ->required();
  command
      .add_option("--output", options.output, "The ONNX file to write, or for YOLO a .weights file")
      ->required();
  command.add_option("--batch", options.batch, "A fixed size, in place of the symbolic one")
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 32));
  command.add_option("--seed", session.execution.seed, "Of random weights");
  add_overwrite_flag(command, options.overwrites);
  add_image_size_flag(command, options.model.image_size);
  add_weights_flag(command, options.model.weights);
  add_dim_flag(command, options.dims);
}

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

// The original also takes a single dash, short names, and an empty list.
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

void define_compare(CLI::App& command, CompareOptions& options, Session& /*session*/) {
  command.add_option("--python", options.python, "The interpreter that has the peers");
  command.set_help_flag();
  command.allow_extras()->parse_complete_callback([&] { options.passed_on = command.remaining(); });
}

void define_report(CLI::App& command, ReportOptions& options, Session& /*session*/) {
  command.add_option("results", options.results, "Files written with --json")->required();
  command.add_option("--output", options.output, "The HTML file to write")->required();
  add_overwrite_flag(command, options.overwrites);
}

void define_diff(CLI::App& command, DiffOptions& options, Session& session) {
  command
      .add_option("results", options.results, "The old file and the new one, written with --json")
      ->required()
      ->expected(2);
  command.add_option("--tolerance", options.tolerance, "The slowdown allowed, as a fraction")
      ->capture_default_str()
      ->check(from_zero_to(1e38));
  add_output_flags(command, session);
}

void define_classify(CLI::App& command, ClassifyOptions& options, Session& session) {
  command.add_option("image", options.images, "JPEG or PNG files")->required();
  command.add_option("--model", options.model.name,
                     "A model from `bench list`; by default, the checkpoint's or resnet18");
  add_image_size_flag(command, options.model.image_size);
  add_weights_flag(command, options.model.weights)->required();
  command.add_option("--labels", options.labels, "A text file with one class name on each line");
  add_execution_flags(command, session);
}

void define_detect(CLI::App& command, DetectOptions& options, Session& session) {
  command.add_option("image", options.images, "JPEG or PNG files")->required();
  command.add_option("--model", options.model.name,
                     "yolov3 or yolov3-tiny; by default, what the weights fit");
  add_image_size_flag(command, options.model.image_size);
  add_weights_flag(command, options.model.weights)->required();
  command.add_option("--labels", options.labels, "A text file with one class name on each line");
  add_anchors_flag(command, options.anchors,
                   "W,H,W,H,... in pixels; by default a checkpoint's, or else the published ones");
  const auto fraction = [&](const char* name, double& value, const char* help) {
    command.add_option(name, value, help)->capture_default_str()->check(from_zero_to(1));
  };
  fraction("--score-threshold", options.suppression.score_threshold,
           "The score that a box must beat");
  fraction("--iou-threshold", options.suppression.iou_threshold,
           "The overlap above which a better box of its class suppresses one");
  command.add_option("--output", options.output,
                     "A PNG or JPEG file with the boxes drawn; for several pictures, a folder");
  add_overwrite_flag(command, options.overwrites);
  add_execution_flags(command, session);
}

// CLI11 reads brackets in a value as a list's. A mark before a prompt keeps it as it was typed.
void mark_prompts(std::vector<std::string>& words) {
  constexpr std::string_view joined = "--prompt=";
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i] == "--prompt" && i + 1 < words.size()) {
      words[++i].insert(0, ":");
    } else if (words[i].starts_with(joined) && words[i] != joined) {
      words[i].insert(joined.size(), ":");
    }
  }
}

void define_generate(CLI::App& command, GenerateCommandOptions& options, Session& session) {
  const CLI::Range count(int64_t{0}, int64_t{1} << 31);
  command.add_option("folder", options.folder, "A Hugging Face folder of Llama or GPT-2")
      ->required();
  command.add_option("--prompt", options.prompt, "The text to continue; no chat template is added")
      ->required()
      ->transform([](const std::string& marked) { return marked.substr(1); });
  command.add_option("--tokens", options.tokens, "The most new ones; by default 64, if they fit")
      ->check(count);
  command
      .add_option("--temperature", options.temperature,
                  "By default 0, which is greedy; or 1 with --top-k or --top-p")
      ->check(from_zero_to(1e38));
  command.add_option("--top-k", options.top_k, "Draw from this many of the likeliest tokens")
      ->check(count);
  command.add_option("--top-p", options.top_p, "Draw from the likeliest that make up this chance")
      ->check(from_zero_to(1));
  command.add_flag("--score", options.scores, "Add the prompt's mean next-token cross-entropy");
  add_execution_flags(command, session);
  command.get_option("--seed")->description("Of the draws");
  for (const char* flag : {"--data-format", "--winograd"})
    command.remove_option(command.get_option(flag));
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

template <class Options>
Command bind_command(void (*run)(const Options&, const Session&),
                     const std::shared_ptr<Options>& options) {
  Command command{[run, options](const Session& session) { run(*options, session); }};
  if constexpr (requires(Session session) { files_of(*options, session); })
    command.files = [options](const Session& session) { return files_of(*options, session); };
  command.shares_work =
      std::is_same_v<Options, FitCommandOptions> || std::is_same_v<Options, KerasSuiteOptions>;
  command.reads_model_folder = std::is_same_v<Options, GenerateCommandOptions>;
  if constexpr (requires { options->workload; })
    command.reads_model_folder = is_model_folder(options->workload.model.name);
  return command;
}

// A folder's weights are widened as they are read. Any other model computes in its weights' type.
void settle_dtypes(Session& session, const Command& command) {
  Execution& execution = session.execution;
  if (command.reads_model_folder || execution.weights_dtype == "f32") return;
  if (std::holds_alternative<Quantization>(execution.weight_format()))
    throw UsageError(fmt::format("--weights-dtype {} is for a Hugging Face model folder",
                                 execution.weights_dtype));
  if (session.given.insert("--dtype").second) execution.dtype = execution.weights_dtype;
}

}  // namespace

Command parse_command_line(Session& session) {
  CLI::App app("Times eager against graph execution. With no command, it runs a one-minute tour.",
               "bench");
  app.set_version_flag("--version", "tandem " TANDEM_VERSION);
  app.require_subcommand(0, 1);
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return printable_message(error.what()) + "\nRun with --help for more information.\n";
  });
  add_timing_flags(app, session);
  read_numbers_strictly(app);
  Command chosen{tour};
  CLI::App* parent = &app;
  const auto add_command = [&]<class Options>(const char* name, const char* summary,
                                              void (*run)(const Options&, const Session&),
                                              void (*define)(CLI::App&, Options&, Session&)) {
    const auto options = std::make_shared<Options>();
    CLI::App& own = *parent->add_subcommand(name, summary);
    own.callback([&chosen, run, options] { chosen = bind_command(run, options); });
    define(own, *options, session);
    read_numbers_strictly(own);
  };
  add_command("list", "List the workloads and models", list_command, define_list);
  add_command("run", "Time one workload in each mode", run_command, define_run);
  add_command("profile", "Show where the time goes, and what tracing buys", profile_command,
              define_profile);
  add_command("dispatch", "Time each op by size and mode, and each stage of a call",
              dispatch_command, define_dispatch);
  add_command("fit", "Train a model on a dataset", fit_command, define_fit);
  add_command("dqn", "Train a deep Q-network in each mode", dqn_command, define_dqn);
  add_command("compare", "Time the installed frameworks beside this one", compare_command,
              define_compare);
  add_command("report", "Turn result files into a page of charts", report_command, define_report);
  add_command("diff", "Fail if a result got slower or larger", diff_command, define_diff);
  add_command("classify", "Print the five best classes of each picture", classify_command,
              define_classify);
  add_command("detect", "Find the objects in each picture", detect_command, define_detect);
  add_command("generate", "Continue a prompt with a language model", generate_command,
              define_generate);
  add_command("export", "Write a model as an ONNX file", export_command, define_export);
  parent = app.add_subcommand("suite", "Run a published benchmark protocol")->require_subcommand(1);
  add_command("eager", "TensorFlow's eager ResNet50 and DenseNet", eager_suite, define_eager_suite);
  add_command("keras", "TensorFlow's Keras application benchmark", keras_suite, define_keras_suite);
  add_command("precision", "32 bits against 16, in both data formats", precision_suite,
              define_precision_suite);
  add_command("yolo", "YOLOv3's inference, and an epoch in four ways", yolo_suite,
              define_yolo_suite);
  try {
    // Often an unset shell variable, which would pass for a flag that was left out.
    std::vector<std::string> words = session.arguments;
    if (std::ranges::count(words, "") != 0) throw CLI::ValidationError("an argument is empty");
    if (words.size() > 2 && words[0] == "suite" && words[1] == "keras")
      std::ranges::transform(words, words.begin(), with_usual_spelling);
    if (std::ranges::count(words, "generate") != 0) mark_prompts(words);
    // CLI11 would take the next word for its value.
    for (const std::string& word : words) {
      if (word.starts_with("--") && word.find('=') == word.size() - 1)
        throw CLI::ValidationError(word + " has an empty value");
    }
    std::ranges::reverse(words);  // CLI11 takes them from the back.
    app.parse(words);
  } catch (const CLI::ParseError& error) {
    throw Exit(app.exit(error) == 0 ? 0 : 2);
  }
  for (const CLI::App* command = &app; command != nullptr;) {
    for (const CLI::Option* option : command->parse_order())
      session.given.insert(option->get_name());
    command = command->get_subcommands().empty() ? nullptr : command->get_subcommands()[0];
  }
  settle_dtypes(session, chosen);
  return chosen;
}

}  // namespace tandem::bench
