// Async eager: the calling thread checks each op and allocates its outputs, and a worker runs the
// kernel. Reading a tensor waits for it, on any thread and in any mode.
#pragma once

#include "tandem/runtime/scoped.h"

namespace tandem {
namespace detail {
class Stream;
}  // namespace detail

/// Queues this thread's kernels while it lives. The worker takes the caller's thread count and
/// floating-point flags. The caller waits when 1,024 kernels or 64 MiB of operands are queued, and
/// for a kernel that reads borrowed memory. Leaving the scope does not wait.
class AsyncScope {
 public:
  AsyncScope();

 private:
  detail::Override<detail::Stream*> stream_;
};

/// Waits for every kernel that this thread has queued, and for the GPUs, and throws the first error
/// since the last sync. Reading a failed kernel's output, or anything computed from it, throws that
/// error too.
void sync();

}  // namespace tandem
