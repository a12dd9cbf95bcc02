#include "tandem/runtime/internal/threads.h"

#include <csignal>

namespace tandem::detail {

constinit std::atomic<uint32_t> fork_count = 0;
[[maybe_unused]] static const int counts_forks =
    pthread_atfork(nullptr, nullptr, [] { ++fork_count; });

std::thread start_thread(std::function<void()> work) {
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  // A fault belongs to the thread that made it, and a profiler samples every thread.
  for (const int own : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGPROF})
    sigdelset(&blocked, own);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  std::thread thread;
  try {
    thread = std::thread(std::move(work));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the result says so
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return thread;
}

}  // namespace tandem::detail
