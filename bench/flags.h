#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "tandem/graph/options.h"
#include "tandem/models/parallel/communicator.h"
#include "tandem/ops/suppression.h"
#include "tandem/ops/window.h"
#include "tandem/runtime/dtype.h"

namespace tandem::bench {

/// A mistake on the command line: exit status 2.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Ends the program, which has said all there is to say.
class Exit : public std::runtime_error {
 public:
  explicit Exit(int status) : std::runtime_error("exit"), status(status) {}
  int status;
};

inline DType float_dtype(const std::string& name) {
  return name == "f16" ? f16 : name == "bf16" ? bf16 : f32;
}

/// An empty one has a default that depends on the others.
struct FitFlags {
  std::string data;
  std::optional<int64_t> epochs, steps;
  std::string optimizer = "adam";
  std::optional<double> learning_rate, head_learning_rate;
  std::string schedule;
  int64_t warmup_steps = 0;
  double momentum = 0;
  std::optional<double> weight_decay, clip_norm;
  int64_t accumulate = 1;
  std::string loss;
  std::string loss_scale;
  std::string freeze, augment;  ///< Lists, with commas.
  std::optional<int64_t> patience;
  int64_t samples = 1024;
  std::optional<int64_t> classes;
  std::optional<double> validation_split;
  int workers = 1;
  std::string log_dir, checkpoint;
  int64_t checkpoint_every = 0;
  std::optional<std::string> resume;  ///< Empty for the file of --checkpoint.
  bool checks_nans = false;
  std::string reduce_dtype = "f32";
};

struct SuiteFlags {
  std::vector<std::string> models, labels;
};

struct KerasFlags {
  int64_t epochs = 2;
  std::optional<int64_t> images, train_images, eval_images;
  std::optional<int> gpus;
  bool is_eager = false, is_synthetic = true, distributes = false;
  std::vector<std::string> callbacks{"ExamplesPerSecondCallback", "LoggingMetricCallback"};
  std::string logger, log_dir, test_id;
};

/// The command line's values. Each command reads those that it offers.
struct Flags {
  std::string workload;
  std::vector<Mode> modes;  ///< Empty for the command's default.
  std::string task = "infer";
  std::optional<int64_t> batch;
  std::optional<Size2d> image_size;
  std::string dtype = "f32";
  std::string weights_dtype = "f32";
  std::string data_format = "nchw";
  std::string device = "cpu";
  std::string feed = "device";
  std::string tf32 = "off";
  std::string deterministic = "on";
  int threads = 0;
  std::string kernel_library = "automatic";
  std::string winograd = "on";
  std::optional<int> warmup;
  std::optional<int> iters;
  uint64_t seed = 0;
  std::string weights;
  std::string trace_scope = "step";
  double dispatch_delay = 0;
  bool json = false;
  bool overwrites = false;

  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, int64_t> dims;
  std::string dump_graph;
  std::string save_case;
  std::string trace;

  std::vector<std::string> files;  ///< Pictures or results.
  std::string labels;
  std::string anchors;
  SuppressionOptions suppression;
  std::string output;
  double tolerance = 0.05;

  std::vector<std::string> ops;
  std::vector<int64_t> elements{1, 16, 256, 4096, 65536, 1048576};

  std::string environment = "gridworld";
  std::optional<int> episodes;
  bool is_sliced = false;

  std::string python;
  std::vector<std::string> passed_on;

  FitFlags fit;
  bool is_exporting = false;
  bool is_quick = false;
  SuiteFlags suite;
  KerasFlags keras;
  std::set<std::string> given;  ///< The flags that were typed, such as "--seed".

  std::vector<std::string> arguments;          ///< As typed.
  const Communicator* communicator = nullptr;  ///< Null unless there are several ranks.

  int ranks() const { return communicator != nullptr ? communicator->size() : 1; }
  bool is_first_rank() const { return communicator == nullptr || communicator->rank() == 0; }
  /// The GPU of `--device cuda`.
  int own_gpu() const { return communicator != nullptr ? communicator->local_rank() : 0; }

  std::vector<Mode> modes_or(const std::vector<Mode>& usual) const {
    return modes.empty() ? usual : modes;
  }
  std::optional<DType> autocast() const {
    if (dtype == "f32" && weights_dtype == "f32") return std::nullopt;
    return float_dtype(dtype);
  }
  bool trains() const { return task == "train"; }
  bool is_nhwc() const { return data_format == "nhwc"; }
};

}  // namespace tandem::bench
