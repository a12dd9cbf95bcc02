#pragma once

#include "tandem/ops/norm.h"
#include "tandem/runtime/variable.h"

namespace tandem::nn {

/// What a BatchNorm does with a training batch's statistics.
void update_running_statistics(const Variable& mean, const Variable& variance,
                               const BatchNormResult& batch, double momentum);

}  // namespace tandem::nn
