// One training loop for every mode. docs/training.md is its manual.
#pragma once

#include <atomic>

#include "tandem/graph/options.h"
#include "tandem/models/nn/loss_scaler.h"
#include "tandem/models/nn/optimizers.h"
#include "tandem/models/nn/sequential.h"
#include "tandem/models/parallel/communicator.h"
#include "tandem/models/train/callback.h"
#include "tandem/models/train/dataset.h"
#include "tandem/ops/softmax.h"

namespace tandem {

/// A loss or a metric: one number, the mean over a batch.
class ScoreFunction : public std::function<Tensor(const Tensor& output, const Tensor& target)> {
 public:
  using function::function;
  /// For losses such as `td::cross_entropy`, whose default argument a pointer does not carry.
  ScoreFunction(Tensor (*loss)(const Tensor&, const Tensor&, Reduction));
};

struct FitOptions {
  Mode mode = Mode::graph;
  int64_t batch = 32;  ///< Of all ranks together.
  /// Training ends at the first of these to be reached; with neither, after one epoch. Both are
  /// totals, which count what a resumed run had done.
  std::optional<int64_t> epochs = std::nullopt;
  std::optional<int64_t> steps = std::nullopt;
  uint64_t seed = 0;  ///< Of the order and the augmentation.
  bool shuffle = true;
  int workers = 1;

  /// Batches whose gradients make one step. They run one after another, so memory is that of one.
  int64_t accumulate = 1;
  std::optional<double> clip_norm = std::nullopt;
  std::optional<DType> autocast = std::nullopt;
  std::optional<nn::LossScaler> scaler = std::nullopt;

  /// Measured after each epoch, and at the end. It must outlive the call.
  const Dataset* validation = nullptr;
  int64_t validate_every = 1;  ///< Epochs. Those between have no `val_` scores.
  std::map<std::string, ScoreFunction> metrics = {};
  std::vector<std::shared_ptr<Callback>> callbacks = {};

  /// A checkpoint to continue from. It brings the seed.
  std::filesystem::path resume = {};
  /// Ends the run after the present batch, with no validation. A signal handler may set it.
  const std::atomic<bool>* interrupt = nullptr;

  /// The ranks that share each batch, such as `&mpi_world()`. All start from rank 0's state, and
  /// only that one reads `resume`.
  const Communicator* communicator = nullptr;
  /// What gradients are rounded to on their way between ranks; f16 or bf16 halves the bytes.
  std::optional<DType> reduce_dtype = std::nullopt;
};

/// Of this call alone, if it resumed another.
struct FitResult {
  int64_t first_step = 0;
  int64_t steps = 0;                ///< The total reached.
  std::vector<double> step_losses;  ///< Each step's own mean.
  std::vector<Scores> epochs;       ///< Means over each whole epoch, and `val_` scores.
  Scores validation;                ///< Of the final weights.
  std::vector<double> epoch_s;      ///< Without validation. The first and last may be partial.
  double wall_s = 0;
  double data_wait_s = 0;
  int64_t examples = 0;    ///< On all ranks.
  int64_t bytes_sent = 0;  ///< That this rank gave to the steps' reductions.
  bool was_interrupted = false;
};

/// Trains `model`, which shares its Variables with the caller's, and leaves it in the mode that it
/// had. A loss that is not finite throws, and names the step.
FitResult fit(const nn::AnyModule& model, const nn::Optimizer& optimizer, const ScoreFunction& loss,
              const Dataset& data, const FitOptions& options = {});

/// The loss and the metrics over all of `data`, in evaluation mode. Of the options it reads the
/// mode, batch, workers, autocast, metrics and communicator, and gives nothing once interrupted.
Scores evaluate(const nn::AnyModule& model, const ScoreFunction& loss, const Dataset& data,
                const FitOptions& options = {});

/// The step at which `fit` ends, unless it is stopped.
int64_t total_steps(const Dataset& data, const FitOptions& options);

}  // namespace tandem
