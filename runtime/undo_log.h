#pragma once

#include <unordered_set>

#include "tandem/runtime/variable.h"

namespace tandem {
namespace detail {
class Tracer;
}  // namespace detail

/// While it lives, keeps the value that each Variable had before this thread first wrote it, so
/// that a step can be taken back. For a traced step, open it inside the traced function.
class UndoLog {
 public:
  struct Entry {
    Variable variable;
    Tensor before;
  };

  UndoLog();

  /// The writes so far. Later ones start a new list.
  PoolVector<Entry> take();

  /// For the executors, not for programs: tells the open logs that `variable` is about to change.
  static void before_write(const Variable& variable);

 private:
  PoolVector<Entry> entries_;
  std::unordered_set<uint64_t, std::hash<uint64_t>, std::equal_to<>,
                     detail::PoolAllocator<uint64_t>>
      seen_;
  detail::Override<UndoLog*> innermost_;
  const detail::Tracer* tracer_;
};

}  // namespace tandem
