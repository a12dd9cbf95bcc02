// The library as a guest: memory and threads.
#include <map>
#include <random>
#include <thread>

#include "tandem/runtime/internal/hash.h"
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

TEST_CASE("large blocks that are freed serve other sizes, and never overlap") {
  td::trim_memory_cache();
  const auto floats = [](int64_t kibibytes) { return kibibytes << 8; };
  td::zeros({floats(40 << 10)});
  const size_t allocations = td::memory_stats().system_allocations;
  std::mt19937 random(1);
  std::array<Tensor, 6> held;
  for (int step = 0; step < 100; ++step) {
    Tensor& x = held[random() % held.size()];
    if (x.defined()) CHECK(td::min(x).item<int>() == td::max(x).item<int>());
    x = {};
    x = td::full({floats(1025 + static_cast<int64_t>(random() % 2000))}, step, td::f32);
  }
  held = {};
  td::zeros({floats(39 << 10)});
  // Only small blocks are new.
  CHECK(td::memory_stats().cached_bytes < 42 << 20);
  CHECK(td::memory_stats().system_allocations < allocations + 20);
}

TEST_CASE("running out of memory is an error that gives the size, and leaves the library usable") {
  const Variable weight(td::ones({1}));
  for (const td::Mode mode : modes) {
    const auto step = td::trace(
        [&](int64_t size) {
          weight.assign(weight + td::max(td::cumsum(td::broadcast_to(weight * 2, {size}), 0)));
        },
        mode);
    check_error([&] { step(int64_t{100'000'000'000'000}); },
                {"out of memory", "asked for ", "00000000000000 bytes"});
    CHECK(same(weight, {1}));
    step(int64_t{2});
    CHECK(same(weight, {5}));
    weight.assign(td::ones({1}));
  }
  CHECK_THROWS_AS(td::zeros({1LL << 47}), td::OutOfMemory);
}

TEST_CASE("a queued graph whose arena is too large leaves its Variables as they were") {
  const Variable weight(td::ones({1}));
  const auto step = td::trace([&] {
    weight.assign(weight + td::max(td::cumsum(td::broadcast_to(weight, {1LL << 44}), 0)));
  });
  const td::AsyncScope queued;
  CHECK_THROWS_AS(step(), td::OutOfMemory);
  CHECK(same(weight, {1}));
}

TEST_CASE("absurd sizes are errors, and none wraps around") {
  const Tensor huge = td::broadcast_to(td::ones({}), {1, 1LL << 48});
  CHECK_THROWS_AS(td::matmul(huge, td::transpose(huge)), td::Error);
  check_error([&] { td::concat(Tensors(65536, huge), 1); }, {"too large"});
  check_error([] { td::split(td::zeros({0}), 1LL << 60); }, {"split", "at most"});
  check_error(
      [] {
        td::conv_transpose2d(td::ones({1, 1, 2, 2}), td::ones({1, 1, 1, 1}), {},
                             {.stride = 1 << 20});
      },
      {"strides"});
  check_error([] { td::Spec::in_order(td::f32, {2, 3}, {0, 9}); }, {"list each axis once"});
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

TEST_CASE("specs whose hashes are marked as unique share them with no other") {
  std::map<uint64_t, td::Spec> seen;
  std::mt19937 random(1);
  int unique = 0;
  for (int trial = 0; trial < 50000; ++trial) {
    td::Shape shape;
    td::Strides strides;
    const auto near_a_power_of_two = [&](unsigned bits) {
      return (int64_t{1} << (random() % bits)) - static_cast<int64_t>(random() % 2);
    };
    for (unsigned rank = random() % 5, axis = 0; axis < rank; ++axis) {
      shape.push_back(near_a_power_of_two(32 / rank));
      strides.push_back(near_a_power_of_two(32 / rank));
    }
    const td::Spec spec(td::all_dtypes[random() % td::all_dtypes.size()], shape, strides);
    if ((spec.hash() & td::detail::unique_hash_bit) == 0) continue;
    ++unique;
    if (seen.try_emplace(spec.hash(), spec).first->second != spec) FAIL(td::to_string(spec));
  }
  CHECK(unique > 10000);
}
