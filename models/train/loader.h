#pragma once

#include <optional>

#include "tandem/models/train/dataset.h"

namespace tandem {

struct LoaderOptions {
  int64_t batch = 32;
  bool shuffle = true;
  uint64_t seed = 0;
  int64_t epochs = 1;
  /// Counted across epochs. This and the seed are all of a loader's state.
  int64_t first_batch = 0;
  /// Threads that load ahead, two batches each. With 0, or if the system refuses them, `next` does
  /// the work. A forked child goes on with threads of its own.
  int workers = 1;
  /// Of each batch, it loads only this rank's share.
  int rank = 0;
  int ranks = 1;
};

/// Ranks split a batch evenly, and get two samples each where a whole batch allows that. So a short
/// one may leave some out. They load rank 0's share again, to have something to run, with `own` 0.
struct BatchShare {
  int64_t own = 0;
  int64_t all = 0;
};

/// Gives a dataset's batches, in an order that follows from the seed and the epoch alone. An
/// epoch's last batch may be short. Batch norm cannot train on one sample, so a lone last one takes
/// another from the batch before, or joins it where batches have two.
class Loader {
 public:
  /// `dataset` must outlive this.
  explicit Loader(const Dataset& dataset, const LoaderOptions& options = {});
  ~Loader();
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;

  /// Nothing after the last epoch. Throws what loading that batch threw.
  std::optional<Sample> next();

  /// The samples of the batch that `next` gave last.
  BatchShare share() const;

 private:
  class Queue;
  std::unique_ptr<Queue> queue_;
};

int64_t batches_per_epoch(int64_t samples, int64_t batch);

}  // namespace tandem
