// The library as a guest: memory and threads.
#include <thread>

#include "tandem/tests/support/checks.h"

TEST_CASE("freed blocks are reused, and the cache can be bounded and trimmed") {
  td::zeros({1 << 20});
  const size_t allocations = td::memory_stats().system_allocations;
  td::zeros({1 << 20});
  CHECK(td::memory_stats().system_allocations == allocations);
  CHECK(td::memory_stats().cached_bytes >= 4 << 20);

  const size_t limit = td::set_memory_cache_limit(1 << 20);
  td::zeros({1 << 21});
  CHECK(td::memory_stats().cached_bytes <= 1 << 20);
  td::set_memory_cache_limit(limit);
  td::trim_memory_cache();
  CHECK(td::memory_stats().cached_bytes == 0);
}

TEST_CASE("running out of memory is an error that leaves the library usable") {
  check_error([] { td::zeros({1LL << 50}); }, {"out of memory", "4503599627370496 bytes"});
  CHECK(same(td::ones({1}) + 1, {2}));
}

TEST_CASE("a tensor may be freed on any thread, and a finished thread leaks nothing") {
  td::trim_memory_cache();
  const size_t before = td::memory_stats().in_use_bytes;
  {
    Tensors tensors;
    std::thread([&] {
      for (int i = 0; i < 2000; ++i) tensors.push_back(td::full({3}, i) + 1);
    }).join();
    CHECK(same(tensors[7], {8, 8, 8}));
    std::thread([&] { tensors.resize(1000); }).join();
  }
  td::trim_memory_cache();
  CHECK(td::memory_stats().in_use_bytes == before);
}

TEST_CASE("the thread count belongs to the calling thread, and 1 starts none") {
  const auto live_threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const int usual = td::num_threads();
  std::thread([&] {
    td::set_num_threads(1);
    const auto before = live_threads();
    td::sum(td::conv2d(td::ones({4, 32, 32, 32}), td::ones({32, 1, 3, 3}), {}, {.groups = 32}));
    td::matmul(td::ones({300, 300}), td::ones({300, 300}));
    CHECK(live_threads() == before);
  }).join();
  CHECK(td::num_threads() == usual);
  check_error([] { td::set_num_threads(-1); }, {"set_num_threads", "-1"});
}
