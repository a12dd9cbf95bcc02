// Counter-based random numbers. A draw is a pure function of the seed, the count of earlier draws
// and the element's index, so it is the same in every mode and on any number of threads.
#pragma once

#include <cstdint>

#include "tandem/runtime/variable.h"

namespace tandem {

/// A shared handle, like the Variable that holds its state.
class Generator {
 public:
  explicit Generator(uint64_t seed = 0);

  /// Starts the sequence of `seed` from its first draw.
  void seed(uint64_t seed) const;

  /// i64[2]: the seed, and the number of draws so far.
  const Variable& state() const { return state_; }

 private:
  Variable state_;
};

/// This thread's generator, which layers use to initialise themselves and to drop out. Its seed
/// starts as 0.
const Generator& default_generator();

/// Seeds this thread's default generator.
void manual_seed(uint64_t seed);

}  // namespace tandem
