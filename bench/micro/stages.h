// The parts of an eager call, each timed by itself.
#pragma once

#include <string>
#include <vector>

#include "tandem/bench/micro/micro_timer.h"
#include "tandem/bench/micro/op_samples.h"

namespace tandem::bench {

struct StageTime {
  std::string name;
  MicroTime time;
  std::string note;
};

/// Of a one-element add.
std::vector<StageTime> time_stages();

/// The sample's kernels alone, on memory that is already there. A view has none.
MicroCase kernels_of(const OpSample& sample);

}  // namespace tandem::bench
