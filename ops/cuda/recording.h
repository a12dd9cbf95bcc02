// Where this thread's work goes: to the GPU's stream, into a recording, or into an update of one.
#pragma once

#include <optional>

#include "tandem/ops/cuda/device/params.h"
#include "tandem/ops/cuda/gpu.h"

namespace tandem::cuda_backend {

struct Launch {
  cudaKernel_t kernel;
  dim3 blocks;
  unsigned threads;
  const void* params;
};

void queue(const Gpu& gpu, const Launch& launch);

/// Throws the error of a check that has failed.
using Refusal = std::function<void(const CheckReport&)>;

/// What a check that has failed does on the device: it fills `report`, and sets `*halted`.
struct Deferral {
  CheckReport* report;
  Int* halted;
  Int check;
};

/// Nothing if the check has to wait for its own report. `refusal` must live as long as its graph.
std::optional<Deferral> defer_check(const Refusal& refusal);

}  // namespace tandem::cuda_backend
