// Traces that read computed values on the host.
#include <thread>

#include "tandem/tests/support/checks.h"

namespace {

int64_t count_positive(const Tensor& x) { return td::specialize(td::sum(x > 0.F)).item<int64_t>(); }

// Reads values from before each of its two cuts.
Tensor twice_cut(const Tensor& x) {
  const Tensor doubled = x * 2;
  const Tensor best = td::topk(doubled, count_positive(x)).values;
  const Tensor large = td::slice(best, 0, 0, count_positive(best - 5));
  return large + td::sum(doubled) + td::sum(x);
}

}  // namespace

TEST_CASE("a cut trace gives eager's results, and compiles only what follows a new value") {
  for (const td::Mode mode : modes) {
    int compiled = 0;
    const auto count = [&](const std::string& pass, const td::Graph&) {
      compiled += pass == "traced" ? 1 : 0;
    };
    const auto traced = td::trace(twice_cut, mode, {.on_pass = count});
    const std::vector<std::pair<Values, int>> calls{
        {{1, -2, 3}, 3}, {{4, 2, -1}, 3}, {{4, 3, -1}, 4}, {{-1, -1, -1}, 6}, {{-7, 9, 1}, 6}};
    for (const auto& [numbers, graphs] : calls) {
      const Tensor x = td::tensor(numbers);
      CHECK(values(traced(x)) == values(twice_cut(x)));
      if (mode == td::Mode::graph) CHECK(compiled == graphs);
    }
    CHECK(traced.stats().op_by_op_calls == 0);
  }
}

TEST_CASE("a cut trace writes its Variables once, and not if it throws") {
  const Variable total{td::tensor(0.F)};
  const auto traced = td::trace([&](const Tensor& x, const Tensor& index) {
    total.assign(total + 1);
    const auto count = td::specialize(td::cast(total, td::i64)).item<int64_t>() % 3;
    return td::take(td::slice(x, 0, 0, count + 1), index);
  });
  const auto call = [&](int64_t index) { return traced(td::arange(3), td::tensor(index)); };
  for (const double last : {1, 2, 0, 1}) CHECK(same(call(-1), {last}));
  check_error([&] { call(3); }, {"index 3"});
  CHECK(same(total, {4}));
  const auto many = [&] {
    for (int i = 0; i < 50; ++i) call(0);
  };
  std::thread other(many);
  many();
  other.join();
  CHECK(same(total, {104}));
}

TEST_CASE("a cut sees the random numbers that the rest of the call does") {
  const auto traced = td::trace([] {
    const Tensor noise = td::randn({4});
    return std::pair{noise, td::zeros({count_positive(noise)})};
  });
  for (int call = 0; call < 20; ++call) {
    const auto [noise, counted] = traced();
    CHECK(counted.size(0) == count_positive(noise));
  }
}

TEST_CASE("gradients pass a cut, under a tape outside or inside") {
  const auto slope = [](const auto& function, const Tensor& x) {
    td::Tape tape;
    tape.watch(x);
    return tape.gradient(td::sum(td::square(function(x))), x);
  };
  const auto outside = td::trace(twice_cut);
  const auto inside = td::trace([&](const Tensor& x) { return slope(twice_cut, x); });
  for (const Tensor& x : {td::tensor({1.F, -2.F, 3.F}), td::tensor({4.F, 3.F, 5.F})}) {
    CHECK(values(slope(outside, x)) == values(slope(twice_cut, x)));
    CHECK(values(inside(x)) == values(slope(twice_cut, x)));
  }
  CHECK(outside.stats().op_by_op_calls + inside.stats().op_by_op_calls == 0);

  const auto after_loop = [](const Tensor& x) {
    const auto step = [&](const Tensor& y) { return std::pair{td::sin(y) * x, Tensors()}; };
    return twice_cut(td::scan(step, x, 2).first);
  };
  const Tensor x = td::tensor({1.F, -2.F, 8.F});
  CHECK(relative_error(slope(td::trace(after_loop), x), slope(after_loop, x)) < 1e-6);
}

TEST_CASE("a function that cannot be cut runs op by op") {
  const auto in_loop = [](const Tensor& x) {
    const auto step = [](const Tensor& y) { return std::pair{y - count_positive(y), Tensors()}; };
    return td::scan(step, x, 2).first;
  };
  const auto traced = td::trace(in_loop);
  for (int call = 0; call < 2; ++call) CHECK(same(traced(td::tensor({1.F, 5.F})), {-2, 2}));
  CHECK(traced.stats().traces == 1);
  CHECK(traced.stats().last_op_by_op_reason.find("cannot be cut") != std::string::npos);
  check_error([&] { td::graph_of(in_loop, td::ones({2})); }, {"specialize", "inside a loop"});
  check_error([] { td::trace(twice_cut).prepare(Shape{3}); },
              {"specialize", "computed from its f32[3]"});
}

TEST_CASE("a graph or a part that makes no tensor runs in an AsyncScope") {
  const Variable count{td::tensor(int64_t{2}), false};
  const auto first = td::trace(
      [&](const Tensor& x) { return td::slice(x, 0, 0, td::specialize(count).item<int64_t>()); });
  const auto only_checks = td::trace([](const Tensor& x, const Tensor& i) { td::take(x, i); });
  const td::AsyncScope queued;
  const Tensor x = td::tensor({1.F, 2.F, 3.F}) * 2;
  for (int call = 0; call < 2; ++call) CHECK(same(first(x), {2, 4}));
  check_error([&] { only_checks(x, td::tensor({3})); }, {"take", "out of range"});
  td::sync();
}

TEST_CASE("a mask picks items, and cuts a trace at their count") {
  const Tensor x = td::tensor({1.F, -2.F, -3.F, 4.F, 5.F, 6.F}, {3, 2});
  const auto rows = [](const Tensor& a) { return a[td::sum(a, 1) > 0]; };
  const auto traced = td::trace(rows);
  CHECK(same(x[x > 0], {1, 4, 5, 6}));
  CHECK(same(traced(x), {-3, 4, 5, 6}));
  CHECK(same(traced(td::flip(x, 0)), {5, 6, -3, 4}));
  CHECK(traced.stats().traces == 1);
  CHECK(traced(-td::abs(x)).shape() == Shape{0, 2});
  CHECK(x[td::tensor(true)].shape() == Shape{1, 3, 2});
  CHECK(same(td::grad([&](const Tensor& a) { return td::sum(traced(a)); })(x), {0, 0, 1, 1, 1, 1}));
  check_error([&] { x[x[0] > 0]; }, {"index", "bool[2]", "f32[3,2]"});
  check_error([&] { td::take(x, x[0] > 0); }, {"take", "x[mask]"});
}
