// What the library's own threads have in common. docs/architecture.md says who owns them.
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "tandem/runtime/scoped.h"

namespace tandem::detail {

/// Runs `work` on a thread that leaves the process's signals to the host. If the system refuses
/// one, the result is not joinable.
std::thread start_thread(std::function<void()> work);

/// Where one thread waits for a condition that others make true. It holds no lock, so a forked
/// child finds it usable.
class Waiter : Pinned {
 public:
  Waiter() { sem_init(&alarm_, 0, 0); }
  ~Waiter() { sem_destroy(&alarm_); }

  /// Sleeping and being woken costs more than a small kernel, so it first looks for `patience`.
  /// After `selfish` of that it keeps offering its core, which the thread that it waits for may
  /// need.
  void wait_until(const auto& patience, const auto& is_done) {
    using Clock = std::chrono::steady_clock;
    for (Clock::time_point start{};;) {
      for (int look = 0; look < looks_between_yields; ++look, relax()) {
        if (is_done()) return;
      }
      const Clock::time_point now = Clock::now();
      if (start == Clock::time_point{}) start = now;
      if (now - start < static_cast<std::chrono::microseconds>(patience)) {
        if (now - start > selfish) std::this_thread::yield();
        continue;
      }
      is_asleep_.store(true);
      if (!is_done()) sem_wait(&alarm_);
      is_asleep_.store(false);
      start = {};
    }
  }

  /// Call it after the sequentially consistent store that makes the condition true.
  void wake() {
    if (is_asleep_.load() && is_asleep_.exchange(false)) sem_post(&alarm_);
  }

 private:
  static constexpr int looks_between_yields = 256;
  // Two threads that yield to each other at once stay on one core, even if another is idle.
  static constexpr std::chrono::microseconds selfish{20};

  static void relax() {
#ifdef __SSE__
    __builtin_ia32_pause();
#endif
  }

  std::atomic<bool> is_asleep_ = false;
  // Not atomic::wait, whose sleepers turn the notifications of other atomics into system calls.
  sem_t alarm_;
};

/// A process-wide mutex, one for each `Owner`, that no thread holds while the process forks.
template <class Owner>
std::mutex& mutex_across_forks() {
  static constinit std::mutex mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

/// Rises by one in each forked child.
extern constinit std::atomic<uint32_t> fork_count;

/// An object's mutex. A forked child finds it free, since the thread that held it is not there.
template <class Mutex = std::mutex>
class FreedByFork {
 public:
  void lock() {
    if (forks_seen_.load() != fork_count.load()) renew();
    mutex_.lock();
  }
  void unlock() { mutex_.unlock(); }

 private:
  void renew() {
    const std::scoped_lock lock(mutex_across_forks<FreedByFork>());
    if (forks_seen_.load() == fork_count.load()) return;
    std::construct_at(&mutex_);
    forks_seen_.store(fork_count.load());
  }

  Mutex mutex_;
  std::atomic<uint32_t> forks_seen_ = fork_count.load();
};

}  // namespace tandem::detail
