// The part of a graph that depends only on constants and on Variables that it never writes: folded
// and packed weights, mostly. It is rerun when a Variable's version changes.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "tandem/graph/internal/schedule.h"

namespace tandem::detail {

/// Lets the graphs of one function share equal prelude values.
struct PreludeStore {
  struct Value {
    Tensor tensor;
    uint64_t stamp = 0;  ///< Follows from the versions of the Variables that it was made from.
  };

  std::mutex mutex;
  std::unordered_map<uint64_t, std::weak_ptr<Value>> values;  ///< By Buffer::key.
};

class Prelude {
 public:
  /// `schedule` must outlive this.
  Prelude(const Schedule& schedule, std::shared_ptr<PreludeStore> store);

  /// The prelude's buffers that the rest of the graph reads.
  const std::vector<BufferId>& outputs() const { return outputs_; }

  /// Brings the values up to date, and puts one in each of `tensors`.
  void fetch(std::span<Tensor> tensors) const;

 private:
  std::vector<uint64_t> current_stamps() const;
  void recompute() const;

  const Schedule* schedule_;
  std::shared_ptr<PreludeStore> store_;
  std::vector<BufferId> outputs_;
  std::vector<std::shared_ptr<PreludeStore::Value>> values_;
  std::vector<Variable> sources_;
  mutable uint64_t versions_seen_ = 0;  // Guarded by the store's mutex.
};

}  // namespace tandem::detail
