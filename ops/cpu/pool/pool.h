#pragma once

#include "tandem/runtime/op.h"

namespace tandem::cpu_backend {

/// One window of a channels-last image, clipped to it. Offsets are in elements.
struct PoolPlace {
  int64_t pooled, corner;
  int64_t rows, columns, channels;
  int64_t row_stride;
  int64_t divisor;
};

using PoolRoutine = void (*)(const Buffers&, const PoolPlace&);

/// What one of the five pooling ops does at each place, in f32 or f64.
PoolRoutine pool_routine(const Op& op, DType dtype);

}  // namespace tandem::cpu_backend
