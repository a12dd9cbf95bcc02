#pragma once

#include "tandem/ops/internal/loops.h"

namespace tandem::cpu_backend {

/// Copies a tensor into memory with other strides.
class StridedCopy {
 public:
  StridedCopy(const Spec& source, const Spec& target, int threads)
      : StridedCopy(source.shape(), source, target, threads) {}
  /// Copies only `shape`, which lies within both.
  StridedCopy(const Shape& shape, const Spec& source, const Spec& target, int threads);

  void operator()(const void* source, void* target) const;

 private:
  Loops loops_;
  int64_t element_bytes_;
  int parts_;
};

}  // namespace tandem::cpu_backend
