#pragma once

#include <chrono>

namespace tandem::detail {

/// Seconds on a clock that never goes back. Only differences mean anything.
inline double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace tandem::detail
