#pragma once

#include <algorithm>
#include <cstdint>

namespace tandem {

namespace detail {
void run_parts(int parts, void (*call)(const void* body, int part), const void* body);
}  // namespace detail

/// Cuts [0, count) into `parts` even ranges, and calls `body(begin, end, part)` once for each, on
/// the caller and its workers. Parts may run one after another, so none may wait for another. One
/// part starts no thread. An exception from `body` reaches the caller.
template <class Body>
void parallel_for(int parts, int64_t count, const Body& body) {
  if (parts <= 1) {
    body(int64_t{0}, count, 0);
    return;
  }
  const auto one_part = [&](int part) {
    body(count * part / parts, count * (part + 1) / parts, part);
  };
  detail::run_parts(
      parts,
      [](const void* closure, int part) { (*static_cast<decltype(&one_part)>(closure))(part); },
      &one_part);
}

/// How many parts are worth starting for `elements` of cheap work in `tasks` indivisible pieces.
inline int useful_parts(int threads, int64_t elements, int64_t tasks = INT64_MAX) {
  constexpr int64_t elements_per_part = 16384;  // A few times the cost of waking a thread.
  return static_cast<int>(
      std::clamp<int64_t>(std::min(elements / elements_per_part, tasks), 1, threads));
}

}  // namespace tandem
