// What the library's own threads have in common. docs/architecture.md says who owns them.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace tandem::detail {

/// Runs `work` on a thread that leaves the process's signals to the host. If the system refuses
/// one, the result is not joinable.
std::thread start_thread(std::function<void()> work);

/// Where one thread waits for a condition that others make true. It holds no lock, so a forked
/// child finds it usable.
class Waiter {
 public:
  /// Sleeping and being woken costs more than a small kernel, so it first looks for `patience`. It
  /// offers its core meanwhile, which the thread that it waits for may need.
  void wait_until(std::chrono::microseconds patience, const auto& is_done) {
    for (std::chrono::steady_clock::time_point deadline{};; std::this_thread::yield()) {
      for (int look = 0; look < looks_between_yields; ++look, relax()) {
        if (is_done()) return;
      }
      const auto now = std::chrono::steady_clock::now();
      if (deadline == decltype(deadline){}) deadline = now + patience;
      if (now < deadline) continue;
      is_asleep_.store(1);
      if (!is_done()) is_asleep_.wait(1);
      is_asleep_.store(0);
      deadline = {};
    }
  }

  /// Call it after the sequentially consistent store that makes the condition true.
  void wake() {
    if (is_asleep_.load() != 0 && is_asleep_.exchange(0) != 0) is_asleep_.notify_one();
  }

 private:
  static constexpr int looks_between_yields = 256;

  static void relax() {
#ifdef __SSE__
    __builtin_ia32_pause();
#endif
  }

  std::atomic<int> is_asleep_ = 0;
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
