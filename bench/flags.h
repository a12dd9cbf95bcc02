#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "tandem/graph/options.h"
#include "tandem/ops/window.h"

namespace tandem::bench {

/// A mistake on the command line: exit status 2.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The command line's values. Each command reads those that it offers.
struct Flags {
  std::string workload;
  std::vector<Mode> modes;  ///< Empty for the command's default.
  std::string task = "infer";
  std::optional<int64_t> batch;
  std::optional<Size2d> image_size;
  std::string dtype = "f32";
  std::string data_format = "nchw";
  std::string device = "cpu";
  int threads = 0;
  std::string kernel_library = "automatic";
  std::optional<int> warmup;
  std::optional<int> iters;
  uint64_t seed = 0;
  std::string weights;
  std::string trace_scope = "step";
  double dispatch_delay = 0;
  bool json = false;

  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::string dump_graph;
  std::string save_case;
  std::string trace;

  std::vector<std::string> files;  ///< Pictures or results.
  std::string labels;
  std::string output;
  double tolerance = 0.05;

  std::vector<std::string> ops;
  std::vector<int64_t> elements{1, 16, 256, 4096, 65536, 1048576};

  std::string environment = "gridworld";
  std::optional<int> episodes;
  bool is_sliced = false;

  std::string python;
  std::vector<std::string> passed_on;

  std::vector<Mode> modes_or(const std::vector<Mode>& usual) const {
    return modes.empty() ? usual : modes;
  }
  bool trains() const { return task == "train"; }
  bool is_nhwc() const { return data_format == "nhwc"; }
};

}  // namespace tandem::bench
