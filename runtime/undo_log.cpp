#include "tandem/runtime/undo_log.h"

#include "tandem/runtime/internal/context.h"

namespace tandem {

using detail::context;

UndoLog::UndoLog() : innermost_(context.undo_log, this), tracer_(context.tracer) {}

PoolVector<UndoLog::Entry> UndoLog::take() {
  seen_.clear();
  return std::exchange(entries_, {});
}

// A log from outside a trace hears of that trace's writes when its graph runs.
void UndoLog::before_write(const Variable& variable) {
  for (UndoLog* log = context.undo_log; log != nullptr && log->tracer_ == context.tracer;
       log = log->innermost_.before()) {
    const NoGrad no_grad;
    if (log->seen_.insert(variable.id()).second) log->entries_.push_back({variable, variable});
  }
}

}  // namespace tandem
