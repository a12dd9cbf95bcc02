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
  bool json = false;

  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::string dump_graph;

  std::vector<std::string> images;
  std::string labels;

  bool trains() const { return task == "train"; }
  bool is_nhwc() const { return data_format == "nhwc"; }
};

}  // namespace tandem::bench
