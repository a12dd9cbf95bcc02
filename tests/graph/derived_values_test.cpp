// Who shares what is derived from a weight, and when it is freed.
#include <cfenv>
#include <future>
#include <thread>

#include "tandem/tests/support/checks.h"

namespace {

constexpr size_t mebibyte = size_t{1} << 20U;

size_t in_use() { return td::memory_stats().in_use_bytes; }

}  // namespace

TEST_CASE("a prelude follows the settings of the call") {
  const Variable x(td::randn({1, 16, 16, 16}));
  const Variable w(td::randn({16, 16, 3, 3}));
  const auto function = [&](const Tensor& s) {
    return td::conv2d(x / 3, w, {}, {.padding = 1}) * s;
  };
  const auto traced = td::trace(function, {.fold_batch_norm = false});
  const Tensor one = td::ones({});
  const Tensor usual = traced(one);
  td::set_winograd(false);
  CHECK(relative_error(traced(one), function(one)) == 0);
  CHECK(relative_error(traced(one), usual) != 0);
  td::set_winograd(true);
  std::fesetround(FE_UPWARD);
  const Tensor upward = traced(one);
  const Tensor expected = function(one);
  std::fesetround(FE_TONEAREST);
  CHECK(relative_error(upward, expected) == 0);
  CHECK(relative_error(upward, usual) != 0);
  CHECK(relative_error(traced(one), usual) == 0);
}

TEST_CASE("a trace goes with a Variable that was its argument") {
  for (const td::Mode mode : modes) {
    const auto function = td::trace(
        [](const Variable& cache, const Variable& weight, const Tensor& x) {
          cache.assign_slice(0, 0, x);
          return td::sum(cache) + td::sum(td::exp(weight) * x);
        },
        mode);
    const size_t before = in_use();
    {
      std::vector<Variable> kept;
      for (int call = 0; call < 4; ++call) {
        kept.emplace_back(td::zeros({1 << 20}));
        kept.emplace_back(td::zeros({1 << 20}));
        td::Tape tape;
        const Tensor total = function(kept.end()[-2], kept.back(), td::ones({1}));
        CHECK(same(total, {1 + (1 << 20)}));
        CHECK(same(td::max(tape.gradient(total, kept.back())), {1}));
      }
      td::sync();
    }
    CHECK(in_use() < before + mebibyte);
    CHECK(function.stats().cached == 0);
  }
}

TEST_CASE("a trace keeps the Variables that it captured, and goes with its thread's generator") {
  auto captured = std::make_unique<Variable>(td::full({2}, 3));
  const auto noisy = td::trace([&] { return *captured + 0 * td::rand({2}); });
  noisy();
  std::thread([&] { noisy(); }).join();
  CHECK(noisy.stats().cached == 1);
  captured = nullptr;
  CHECK(same(noisy(), {3, 3}));
}

TEST_CASE("eager and every traced function share one packed weight") {
  const td::nn::Linear layer(1024, 1024);
  const Tensor x = td::ones({8, 1024});
  const std::array functions{td::trace(layer), td::trace(layer),
                             td::trace(layer, td::Mode::replay)};
  size_t with_one_form = 0;
  for (int version = 1; version <= 3; ++version) {
    layer.weight.assign(td::full({1024, 1024}, version));
    const Tensor expected = version == 2 ? functions[0](x) : layer(x);
    if (version == 1) with_one_form = in_use();
    for (const auto& function : functions) CHECK(relative_error(function(x), expected) < 1e-6);
    CHECK(relative_error(layer(x), expected) < 1e-6);
    CHECK(in_use() < with_one_form + mebibyte);
  }
}

TEST_CASE("traced functions share computed weights, which go with the last of them") {
  const td::Variable weight(td::randn({1024, 1024, 1, 1}));
  const auto model = [&](const Tensor& x) { return td::conv2d(x, td::tanh(weight)); };
  const Tensor x = td::ones({1, 1024, 4, 4});
  const size_t before = in_use();
  {
    const std::array functions{td::trace(model), td::trace(model), td::trace(model)};
    const Tensor expected = functions[0](x);
    const size_t with_one_form = in_use();
    CHECK(with_one_form > before + (4 * mebibyte));
    for (int threads = 1; threads <= 2; ++threads) {
      td::set_num_threads(threads);
      CHECK(relative_error(functions[threads](x), expected) < 1e-6);
    }
    td::set_num_threads(0);
    CHECK(in_use() < with_one_form + mebibyte);
  }
  CHECK(in_use() < before + mebibyte);
}

TEST_CASE("a cached call does not wait while another signature compiles") {
  std::promise<void> has_begun;
  std::promise<void> may_end;
  bool was_let_go = false;
  const Variable calls(td::zeros({}));
  const auto function = td::trace([&](const Tensor& x) {
    calls.assign(calls + 1);
    if (x.numel() == 1) return x + 1;
    has_begun.set_value();
    was_let_go =
        may_end.get_future().wait_for(std::chrono::seconds(20)) == std::future_status::ready;
    return x + 2;
  });
  function(td::ones({1}));
  std::thread compiler([&] { function.prepare(Shape{2}); });
  has_begun.get_future().wait();
  CHECK(same(function(td::ones({1})), {2}));
  CHECK(function.stats().traces == 1);
  may_end.set_value();
  compiler.join();
  CHECK(was_let_go);
}

TEST_CASE("calls that write Variables take turns, also op by op, and see each other's Switches") {
  for (const bool is_op_by_op : {false, true}) {
    const Variable count(td::zeros({}), false);
    const td::Switch is_first(true);
    const auto step = td::trace([&] {
      count.assign(count + (is_first.get() ? 1000 : 1));
      is_first.set(false);
    });
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        std::optional<td::Tape> tape;
        if (is_op_by_op) tape.emplace(td::persistent);
        for (int call = 0; call < 2000; ++call) step();
      });
    }
    threads.clear();
    CHECK(same(count, {8999}));
  }
}

TEST_CASE("a packed weight follows the rounding direction") {
  const Tensor x = td::randn({1, 16, 16, 16});
  const Tensor w = td::randn({16, 16, 3, 3});
  for (const td::Mode mode : modes) {
    const auto convolve_with = [&](const Variable& weight) {
      return td::trace([&] { return td::conv2d(x, weight, {}, {.padding = 1}); }, mode)();
    };
    const Variable used(w * 1);
    std::fesetround(FE_UPWARD);
    values(convolve_with(used));
    std::fesetround(FE_TONEAREST);
    CHECK(values(convolve_with(used)) == values(convolve_with(Variable(w * 1))));
  }
}
