#pragma once

#include <string>

namespace tandem::bench {

/// What a time depends on, besides the workload.
struct Machine {
  std::string cpu;
  std::string vectors;  ///< The instruction set that the kernels use.
  std::string system;
  int cores;
  int threads;
  bool flushes_denormals;
  std::string gpu;  ///< The default device, if it is one.

  static Machine current();
  /// Also says if a dispatch delay is set.
  std::string summary() const;
};

}  // namespace tandem::bench
