#pragma once

#include <vector>

#include "tandem/bench/study/internal/harness.h"
#include "tandem/runtime/variable.h"

namespace tandem::bench {

/// The subject's step in the variant's mode. `plan` is set in the traced modes. An async step only
/// queues its kernels.
TracedStep runnable(const Subject& subject, const Variant& variant);

/// Throws if TANDEM_MODE would put another in its place, and so mislabel its times.
void require_mode(Mode mode);

/// The values of the Variables that a subject writes, put back when this ends.
class SavedState {
 public:
  explicit SavedState(const Subject& subject);
  ~SavedState() {
    restore();
  }  // NOLINT(bugprone-exception-escape): these values have fitted before
  SavedState(const SavedState&) = delete;
  SavedState& operator=(const SavedState&) = delete;

  void restore() const;
  TensorList current() const { return {variables_.begin(), variables_.end()}; }
  /// The ops that one traced call dispatches, so a loop's body counts once.
  int64_t ops() const { return ops_; }

 private:
  std::vector<Variable> variables_;
  TensorList values_;
  int64_t ops_ = 0;
};

}  // namespace tandem::bench
