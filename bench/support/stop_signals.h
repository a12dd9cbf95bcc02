#pragma once

#include <atomic>
#include <utility>
#include <vector>

namespace tandem::bench {

/// While it lives, the signals that would end a run ask it to stop and save. Keep it only as long
/// as something answers that.
class StopOnSignals {
 public:
  StopOnSignals();
  ~StopOnSignals();
  StopOnSignals(const StopOnSignals&) = delete;
  StopOnSignals& operator=(const StopOnSignals&) = delete;

  static const std::atomic<bool>& is_asked();
  /// As a shell gives for the first signal.
  static int exit_status();

 private:
  std::vector<std::pair<int, void (*)(int)>> before_;
};

}  // namespace tandem::bench
