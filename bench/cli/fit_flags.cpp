#include "tandem/bench/cli/command_flags.h"
#include "tandem/models/recipes/internal/settings.h"
#include "tandem/models/zoo/internal/limits.h"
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

}  // namespace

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

}  // namespace tandem::bench
