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

/// This thread's generator, which layers use to initialise themselves and to drop out. The main
/// thread's seed starts as 0. Another thread's follows from the main thread's, and from how many
/// threads have drawn before it since that was set.
const Generator& default_generator();

/// Seeds this thread's default generator. On the main thread, it also restarts those of all the
/// threads that have not called it themselves.
void manual_seed(uint64_t seed);

namespace detail {
/// Whether `variable` is the state of this thread's default generator. Asking is no draw.
bool is_default_generator(const Variable& variable);
}  // namespace detail

}  // namespace tandem
