#pragma once

#include "tandem/ops/cpu/kernels.h"

namespace tandem::cpu_backend {

KernelPtr prepare_quantized_matmul(const KernelRequest& request);

}  // namespace tandem::cpu_backend
