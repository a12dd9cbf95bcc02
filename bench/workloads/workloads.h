// The workloads: small ops, loops, and a zoo model's or a file's inference or training.
#pragma once

#include <span>
#include <string>

#include "tandem/bench/study/internal/harness.h"
#include "tandem/bench/workloads/models.h"

namespace tandem::bench {

struct WorkloadOptions {
  ModelOptions model = {};
  std::string task = "infer";
  std::optional<int64_t> batch = {};
  std::string trace_scope = "step";
  std::vector<std::string> inputs = {};
  std::map<std::string, int64_t> dims = {};
  bool is_for_export = false;

  bool trains() const { return task == "train"; }
};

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
  Workload (*make)(const WorkloadOptions&, const Execution&);
  nn::AnyModule (*model)() = nullptr;
};
std::span<const WorkloadInfo> other_workloads();

/// Whether a workload's name is that of a folder, and of no built-in one.
bool is_model_folder(const std::string& name);

Workload make_workload(const WorkloadOptions& options, const Session& session);

/// The files of `flag`, by position among `names`. Each is NAME=FILE, or else takes the first place
/// that is free.
std::map<size_t, std::string> match_files(const char* flag, const std::vector<std::string>& files,
                                          const std::vector<std::string>& names);

}  // namespace tandem::bench
