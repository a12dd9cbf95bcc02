// A loader's threads, in a host that forks or runs short of room.
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "tandem/runtime/internal/host.h"
#include "tandem/tests/support/checks.h"
#include "tandem/tests/support/child.h"

namespace {

Values rest_of(td::Loader& loader) {
  Values all;
  while (const auto batch = loader.next()) {
    for (const double value : values(batch->input)) all.push_back(value);
  }
  return all;
}

}  // namespace

TEST_CASE("a forked child gets the rest of a loader's batches, or may just drop it") {
  std::atomic<bool> is_held = true, is_loading = false;
  const td::DatasetPtr data =
      td::transformed(std::make_shared<td::TensorDataset>(td::arange(10), td::arange(10)),
                      [&](const td::Sample& sample, const td::Generator&) {
                        for (; is_held && same(sample.input, {2}); std::this_thread::yield())
                          is_loading = true;
                        return sample;
                      });
  auto loader =
      std::make_unique<td::Loader>(*data, td::LoaderOptions{.batch = 2, .shuffle = false});
  loader->next();
  while (!is_loading) std::this_thread::yield();
  const auto gives_the_rest = [&] {
    is_held = false;
    const bool is_right = rest_of(*loader) == values(td::arange(2, 10));
    loader.reset();
    return is_right;
  };
  CHECK(holds_in_child(gives_the_rest));
  CHECK(holds_in_child([&] { return loader.reset(), true; }));
  CHECK(gives_the_rest());
}

#ifndef __SANITIZE_ADDRESS__
TEST_CASE("a loader works on the threads that it has, if the system refuses more") {
  const td::TensorDataset data(td::arange(10), td::arange(10));
  CHECK(holds_in_child([&] {
    // Larger than any stack that an ended thread has left for reuse.
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, size_t{1} << 30U);
    pthread_setattr_default_np(&attributes);
    const size_t used = std::stoul(td::detail::system_fact("/proc/self/status", "VmSize")) * 1024;
    return std::ranges::all_of(std::array{size_t{1} << 28U, size_t{3} << 29U}, [&](size_t room) {
      const rlimit limit{used + room, RLIM_INFINITY};
      setrlimit(RLIMIT_AS, &limit);
      td::Loader loader(data, {.batch = 2, .shuffle = false, .workers = 3});
      return rest_of(loader) == values(td::arange(10));
    });
  }));
}
#endif
