// The static memory planner: a pure function from sizes and lifetimes to offsets.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tandem {

/// A buffer that is in use from step `first` to step `last`, both included.
struct Lifetime {
  int64_t bytes;
  int first;
  int last;
};

struct MemoryPlan {
  std::vector<int64_t> offsets;  ///< Buffers that are live together never overlap.
  int64_t bytes = 0;
};

/// The most bytes live at one step. No plan is smaller.
int64_t memory_bound(std::span<const Lifetime> buffers);

/// Offsets are sums of sizes, so they share the sizes' alignment.
MemoryPlan plan_memory(std::span<const Lifetime> buffers);

}  // namespace tandem
