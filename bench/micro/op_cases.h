// The loops that `bench dispatch` times.
#pragma once

#include "tandem/bench/micro/micro_timer.h"
#include "tandem/bench/micro/op_samples.h"
#include "tandem/graph/options.h"

namespace tandem::bench {

/// The sample's kernels alone, then its call in each mode, and then, if it has a gradient, its call
/// and backward pass in each mode.
std::vector<MicroCase> cases_of(const OpSample& sample, const std::vector<Mode>& modes);

}  // namespace tandem::bench
