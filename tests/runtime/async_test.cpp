#include <cfenv>
#include <chrono>
#include <thread>

#include "tandem/tests/support/checks.h"

namespace {

std::atomic<bool> gate_is_open = true;

// The identity, once the gate is open. It takes at least 100 microseconds.
constinit const td::Op gated = td::elementwise_op<1>("gated", [](auto x) {
  std::this_thread::sleep_for(std::chrono::microseconds(100));
  gate_is_open.wait(false);
  return x;
});

void set_gate(bool is_open) {
  gate_is_open = is_open;
  gate_is_open.notify_all();
}

}  // namespace

TEST_CASE("async ops and traced calls return before their kernels run, and any thread may read") {
  td::set_num_threads(1);
  const Variable w{td::ones({2})};
  const auto traced = td::trace([&](const Tensor& x) { return w.assign(w + x), w * 10; });
  set_gate(false);
  Tensor result;
  {
    const td::AsyncScope queued;
    result = td::slice(traced(td::apply(gated, {td::tensor({1.F, 2.F})}) + 1), 0, 1, 2);
  }
  std::thread reader([&] { CHECK(same(result, {40})); });
  set_gate(true);
  CHECK(same(w + 1, {4, 5}));
  reader.join();
  td::sync();
}

TEST_CASE("an async error is not lost, and unrelated work still runs") {
  const td::AsyncScope queued;
  const auto bad = [] { return td::take(td::ones({3}), td::tensor({9})); };
  bad();
  check_error(td::sync, {"take", "index 9"});
  td::sync();

  const Tensor derived = td::reshape(bad() + 1, {});
  const Tensor unrelated = td::ones({2}) + 1;
  check_error([&] { derived.item<float>(); }, {"take", "index 9"});
  CHECK(same(unrelated, {2, 2}));
  check_error(td::sync, {"take", "index 9"});
  check_error([] { td::ones({2}) + td::ones({3}); }, {"add:"});  // Shapes are checked at once.
}

TEST_CASE("the async queue is bounded") {
  td::set_num_threads(1);
  const std::vector<float> host(size_t{1} << 20U);
  const size_t before = td::memory_stats().in_use_bytes;
  td::reset_peak_memory();
  const td::AsyncScope queued;
  Tensor total = td::zeros({1});
  for (int i = 0; i < 200; ++i)
    total += td::apply(gated, {td::slice(td::tensor(host), 0, 0, 16)}) + 1;
  for (int i = 0; i < 5000; ++i) total += 1;
  CHECK(td::min(total).item<int>() == 5200);
  CHECK(td::memory_stats().peak_bytes - before < size_t{80} << 20U);
}

TEST_CASE("the worker takes the caller's rounding, and borrowed memory is read at once") {
  std::fesetround(FE_UPWARD);
  const td::AsyncScope queued;
  const Tensor rounded = td::ones({1}) + td::tensor(1e-10F);
  std::fesetround(FE_TONEAREST);
  CHECK(rounded.item<float>() > 1);

  float host = 1;
  const Tensor copy = td::apply(gated, {td::from_buffer(&host, {1})});
  host = 2;
  CHECK(same(copy, {1}));
}

TEST_CASE("a profiler sees each op with its module and its work") {
  const td::nn::Sequential model{td::nn::Linear(8, 4)};
  const Tensor x = td::ones({2, 8});
  const td::Profiler profiler;
  model(x);
  REQUIRE(profiler.events().size() == 2);
  const td::ProfileEvent& product = profiler.events()[1];
  CHECK(product.op == std::string("matmul"));
  CHECK(product.scope == "0");
  CHECK(product.work.flops == 2 * 2 * 8 * 4);
  CHECK(product.work.bytes == 4 * (16 + 32 + 4 + 8));
  CHECK(product.total_s >= product.kernel_s);
}
