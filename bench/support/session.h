// What every command is given beside its own options, and the two ways in which one ends early.
#pragma once

#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "tandem/graph/options.h"
#include "tandem/models/nn/module.h"
#include "tandem/models/parallel/communicator.h"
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

/// How and where a model runs.
struct Execution {
  std::vector<Mode> modes;  ///< Empty for the command's default.
  std::string dtype = "f32";
  std::string weights_dtype = "f32";
  std::string data_format = "nchw";
  std::string device = "cpu";
  std::string tf32 = "off";
  std::string deterministic = "on";
  int threads = 0;
  std::string kernel_library = "automatic";
  std::string winograd = "on";
  uint64_t seed = 0;
  double dispatch_delay = 0;

  std::vector<Mode> modes_or(const std::vector<Mode>& usual) const {
    return modes.empty() ? usual : modes;
  }
  std::optional<DType> autocast() const {
    if (dtype == "f32" && weights_dtype == "f32") return std::nullopt;
    return float_dtype(dtype);
  }
  nn::WeightFormat weight_format() const {
    if (weights_dtype == "q8" || weights_dtype == "q4") return weights_dtype == "q8" ? q8 : q4;
    return float_dtype(weights_dtype);
  }
  bool is_nhwc() const { return data_format == "nhwc"; }
};

struct Timing {
  std::string feed = "device";
  std::optional<int> warmup;
  std::optional<int> iters;
};

/// The flags that may stand before a command's name as well as after it, and how the process was
/// started.
struct Session {
  bool json = false;
  Execution execution;
  Timing timing;

  std::vector<std::string> arguments;          ///< As typed.
  std::set<std::string> given;                 ///< The flags that were typed, such as "--seed".
  const Communicator* communicator = nullptr;  ///< Null unless there are several ranks.

  int ranks() const { return communicator != nullptr ? communicator->size() : 1; }
  bool is_first_rank() const { return communicator == nullptr || communicator->rank() == 0; }
  /// The GPU of `--device cuda`.
  int own_gpu() const { return communicator != nullptr ? communicator->local_rank() : 0; }
};

}  // namespace tandem::bench
