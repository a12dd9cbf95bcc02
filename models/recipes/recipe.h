// A whole training run from one struct of options, as `bench fit` does it. Link tandem::data.
// docs/training.md gives each option's meaning and default.
#pragma once

#include "tandem/models/detection/boxes.h"
#include "tandem/models/train/fit.h"
#include "tandem/ops/window.h"

namespace tandem {

/// An option that is left empty comes from the checkpoint that is resumed, or else has a default
/// that suits the model and the data.
struct Recipe {
  std::string model = {};  ///< A zoo model's name, "gpt-tiny", or an ONNX file.
  /// "synthetic"; a folder of IDX files, of class folders or of VOC annotations; or a text file.
  std::string data = {};
  std::string weights = {};  ///< The file of the first weights.
  std::optional<Size2d> image_size = {};
  std::optional<int64_t> classes = {};  ///< Of IDX labels or synthetic ones.
  std::optional<int64_t> samples = {};  ///< In a synthetic epoch.
  std::optional<double> validation_split = {};
  std::string augment = {};  ///< With commas, as in "flip,shift".
  bool channels_last = false;
  std::map<std::string, int64_t> dims = {};  ///< An ONNX file's symbolic sizes.

  // For a detector.
  std::string loss = {};     ///< "standard" or "published".
  std::string anchors = {};  ///< "fitted", "published", or "W,H,W,H,...".
  std::string labels = {};   ///< A file with one class name on each line.

  std::optional<int64_t> epochs = {}, steps = {};  ///< Totals, which count a resumed run's.
  std::optional<int64_t> batch = {}, accumulate = {};
  std::string optimizer = {};  ///< "sgd", "adam" or "adamw".
  std::optional<double> learning_rate = {}, head_learning_rate = {};
  std::optional<double> momentum = {}, weight_decay = {}, clip_norm = {};
  std::string schedule = {};  ///< "constant", "linear" or "cosine".
  std::optional<int64_t> warmup_steps = {};
  std::string freeze = {};  ///< "none", "norms", "backbone", or layers' names, with commas.
  std::optional<int64_t> patience = {};
  std::optional<uint64_t> seed = {};
  std::optional<DType> dtype = {}, weights_dtype = {};
  std::string loss_scale = {};  ///< "none", a number, "dynamic", or "dynamic:" and a number.

  std::string checkpoint = {};   ///< Replaced each minute, each epoch and at the end.
  int64_t checkpoint_every = 0;  ///< And after every this many steps.
  bool resume = false;           ///< Whether to continue from `checkpoint`, if it exists.
  std::string resume_from = {};  ///< A checkpoint to continue from, which must exist.
  std::string log_dir = {};

  bool check_nans = false;
  /// Hears of choices that were made, such as to replace the last layer.
  std::function<void(const std::string&)> on_note = nullptr;

  // These are as in FitOptions. The metrics and callbacks join the recipe's own.
  Mode mode = Mode::graph;
  int workers = 1;
  std::map<std::string, ScoreFunction> metrics = {};
  std::vector<std::shared_ptr<Callback>> callbacks = {};
  const std::atomic<bool>* interrupt = nullptr;
  const Communicator* communicator = nullptr;
  std::optional<DType> reduce_dtype = {};
};

/// An option that is out of its range, or that does not go with the others.
class RecipeError : public Error {
 public:
  using Error::Error;
};

struct TrainedModel {
  nn::AnyModule model;
  ModelDescription description;  ///< As a checkpoint holds it, with the class names.
  Recipe recipe;                 ///< With the defaults filled in.
  FitResult result = {};
  std::optional<nn::LossScaler> scaler = {};
  /// A detector's, on each split that the data has. Only the first rank has them, and only if the
  /// run was not interrupted.
  std::optional<AveragePrecision> validation_precision = {}, test_precision = {};
};

/// Builds the recipe's model on the default device, loads its data, and trains. It seeds the
/// default generator.
TrainedModel train(const Recipe& recipe);

/// Trains your own model on your own data, so the recipe names neither. The result shares the
/// model's Variables, unless `weights_dtype` asks for a copy in 16 bits.
TrainedModel train(const nn::AnyModule& model, const ScoreFunction& loss, const DatasetSplit& data,
                   const Recipe& recipe = {});

}  // namespace tandem
