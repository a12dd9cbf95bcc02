// What the published protocols share. docs/suites.md describes them.
#pragma once

#include "tandem/bench/workloads/workloads.h"

namespace tandem::bench {

/// What may replace a protocol's published sizes.
struct SuiteSizes {
  bool is_quick = false;
  std::optional<int64_t> batch;
  std::optional<Size2d> image_size;
};

/// Which part of a protocol to run.
struct SuiteChoice {
  std::vector<std::string> models;
  std::string task;  ///< Empty for both.

  bool has_task(bool trains) const { return task.empty() || task == (trains ? "train" : "infer"); }
};

double seconds_of(const std::function<void()>& work);

/// What an eager iteration costs for each image of its batch.
struct Pace {
  double infer_s, train_s;
};

/// From a few iterations on a copy of `model`, at a small batch.
Pace pace_of(const nn::AnyModule& model, Size2d image);

/// Says how long the suite will take, and whether `--quick` has shrunk it.
void announce(const SuiteSizes& sizes, double seconds);

/// Uniform on [0, 1), with the axes in the order of the data format.
Tensor random_images(int64_t batch, Size2d image, bool is_nhwc, uint64_t seed);

/// `--image-size`, or else the model's own, or with `--quick` this one.
Size2d image_size_for(const zoo::ModelInfo& info, const SuiteSizes& sizes, int64_t quick_side);

/// With seeded random weights.
nn::AnyModule random_model(const zoo::ModelInfo& info, Size2d image, const Execution& execution);

}  // namespace tandem::bench
