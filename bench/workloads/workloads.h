// The workloads: `chain`, the small-op ones, and a zoo model's or a file's inference or training.
#pragma once

#include <span>
#include <string>

#include "tandem/bench/flags.h"
#include "tandem/bench/study/study.h"
#include "tandem/models/zoo/catalog.h"

namespace tandem::bench {

struct Workload {
  StudyOptions options;
  Subject subject;
  std::vector<nn::NamedVariable> state = {};
  std::vector<std::string> input_names = {}, output_names = {};  ///< If it has any.
  bool has_open_batch = true;
};

/// A workload that is not a zoo model.
struct WorkloadInfo {
  std::string_view name;
  std::string_view input;
  std::string_view description;
  Workload (*make)(const Flags&);
  nn::AnyModule (*model)() = nullptr;
};
std::span<const WorkloadInfo> other_workloads();

Workload make_workload(const Flags& flags);

/// Throws a UsageError that lists the names.
const zoo::ModelInfo& require_model(const std::string& name);

/// The usual one, or that of `--weights`, with `--image-size`.
zoo::ModelSize model_size(const zoo::ModelInfo& info, const Flags& flags);

/// With the weights of `--weights`, or else seeded random ones, in `--weights-dtype`.
nn::AnyModule make_model(const std::function<nn::AnyModule()>& make, const Flags& flags);

/// From safetensors, or a Darknet file.
void load_model_weights(const nn::AnyModule& model, const std::string& path);

/// Those of `--labels`, or else those stored, or else the classes' numbers.
std::vector<std::string> class_names(const Flags& flags, const ModelDescription& stored,
                                     int64_t classes);

/// The f32 logits of images in the format of `--data-format`.
Tensor call_model(const nn::AnyModule& model, const Tensor& images, bool is_nhwc);

/// Weights, and batch norm's means and variances.
int64_t count_parameters(const std::vector<nn::NamedVariable>& state);

/// The files of `flag`, by position among `names`. Each is NAME=FILE, or else takes the first place
/// that is free.
std::map<size_t, std::string> match_files(const char* flag, const std::vector<std::string>& files,
                                          const std::vector<std::string>& names);

}  // namespace tandem::bench
