// Sharing out work among cores that run at different speeds, as hybrid and shared ones do.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "tandem/runtime/parallel.h"

namespace tandem::cpu_backend {

/// With this many tasks for each thread, the last to finish keeps the others waiting only briefly.
inline constexpr int64_t tasks_per_part = 6;

/// Calls `body(index)` for every index below `count`, in the even ranges of `parallel_for`.
template <class Body>
void parallel_each(int parts, int64_t count, const Body& body) {
  parallel_for(parts, count, [&](int64_t begin, int64_t end, int) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

/// A range of tasks that threads take from either end.
class alignas(64) TaskQueue {
 public:
  void fill(int64_t begin, int64_t end) {
    bounds_.store((end << 32) | begin, std::memory_order_relaxed);
  }

  std::optional<int64_t> take(bool from_front) {
    for (int64_t bounds = bounds_.load(std::memory_order_relaxed);;) {
      const int64_t begin = bounds & 0xffffffff;
      const int64_t end = bounds >> 32;
      if (begin == end) return std::nullopt;
      if (bounds_.compare_exchange_weak(bounds,
                                        from_front ? bounds + 1 : bounds - (int64_t{1} << 32),
                                        std::memory_order_relaxed))
        return from_front ? begin : end - 1;
    }
  }

 private:
  std::atomic<int64_t> bounds_;
};

/// Calls `body(task, part)` for every task below `count`. Each part starts on its own even range,
/// as in `parallel_for`, and then takes from the ends of the others. So `part` may choose scratch
/// memory, but must not change a result.
template <class Body>
void share_tasks(int parts, int64_t count, const Body& body) {
  constexpr int most_queues = 64;
  if (parts <= 1 || count <= parts || count > INT32_MAX) {
    parallel_for(parts, count, [&](int64_t begin, int64_t end, int part) {
      for (int64_t task = begin; task < end; ++task) body(task, part);
    });
    return;
  }
  std::array<TaskQueue, most_queues> queues;
  const int used = std::min(parts, most_queues);
  for (int i = 0; i < used; ++i) queues[i].fill(count * i / used, count * (i + 1) / used);
  parallel_for(parts, parts, [&](int64_t, int64_t, int part) {
    for (int i = 0; i < used; ++i) {
      while (const auto task = queues[(part + i) % used].take(i == 0)) body(*task, part);
    }
  });
}

}  // namespace tandem::cpu_backend
