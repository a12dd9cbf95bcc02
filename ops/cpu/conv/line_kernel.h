#pragma once

#include "tandem/ops/cpu/kernels.h"

namespace tandem::cpu_backend {

/// A convolution that can also compute one line of its output, on the calling thread. Lines count
/// through all the images of a batch.
class LineKernel : public Kernel {
 public:
  /// Input 0 holds only `kept_lines` of the image: line i is in place `i % kept_lines`.
  virtual void run_line(const Buffers& buffers, int64_t line, int64_t kept_lines) const = 0;
};

}  // namespace tandem::cpu_backend
