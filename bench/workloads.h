// The built-in workloads: `chain`, and each zoo model's inference or training step.
#pragma once

#include <optional>
#include <string>

#include "tandem/bench/flags.h"
#include "tandem/bench/study/measure.h"
#include "tandem/models/zoo/catalog.h"

namespace tandem::bench {

inline constexpr const char* chain_name = "chain";
inline constexpr const char* chain_description = "eight cheap elementwise ops on --batch elements";

struct Workload {
  std::string name;
  int64_t batch;
  int64_t parameters;
  std::optional<Size2d> image;
  TensorList inputs;
  std::function<study::Instance()> instantiate;
};

Workload make_workload(const Flags& flags);

/// Throws a UsageError that lists the names.
const zoo::ModelInfo& require_model(const std::string& name);

/// With the weights of `--weights`, or else seeded random ones.
nn::AnyModule make_model(const zoo::ModelInfo& info, Size2d image, const Flags& flags);

/// The logits of images in the format of `--data-format`.
Tensor call_model(const nn::AnyModule& model, const Tensor& images, bool is_nhwc);

/// Weights, and batch norm's means and variances.
int64_t count_parameters(const nn::AnyModule& model);

}  // namespace tandem::bench
