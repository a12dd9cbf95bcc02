#include "tandem/bench/cli/command_flags.h"

namespace tandem::bench {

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

}  // namespace tandem::bench
