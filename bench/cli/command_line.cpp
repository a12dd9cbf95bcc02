#include "tandem/bench/cli/command_line.h"

#include "tandem/bench/cli/command_flags.h"
#include "tandem/bench/commands/tour.h"
#include "tandem/bench/support/terminal.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::bench {
namespace {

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
