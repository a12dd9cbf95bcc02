// prepare, only_prepared, and the two environment variables.
#include <cstdlib>

#include "tandem/tests/support/checks.h"

namespace {

template <class Function>
auto traced_with(const char* variable, const char* value, Function function) {
  setenv(variable, value, 1);
  const std::unique_ptr<const char, int (*)(const char*)> unset(variable, unsetenv);
  return td::trace(function);
}

}  // namespace

TEST_CASE("prepare compiles and pins a signature without running it") {
  const Variable calls{td::zeros({})};
  const auto traced =
      td::trace([&](const Tensor& x) { return calls.assign(calls + 1), x * 2; }, {.max_traces = 1});
  traced.prepare(Shape{2});
  traced.prepare(td::Spec(td::i32, {3}));
  CHECK(same(calls, {0}));
  for (const int size : {4, 5}) traced(td::ones({size}));
  CHECK(same(traced(td::ones({2})), {2, 2}));
  CHECK(same(traced(td::ones({3}, td::i32)), {2, 2, 2}));
  CHECK(traced.stats().traces == 4);
  CHECK(traced.stats().hits == 2);
}

TEST_CASE("only_prepared makes any other signature an error") {
  const auto traced = td::trace(td::relu, {.only_prepared = true});
  traced.prepare(Shape{2});
  CHECK(same(traced(td::ones({2})), {1, 1}));
  check_error([&] { traced(td::ones({3})); }, {"not prepared", "was f32[2] and is f32[3]"});
}

TEST_CASE("TANDEM_MODE overrides the mode") {
  const auto reads = [](const Tensor& x) { return x * x.item<float>(); };
  CHECK(same(traced_with("TANDEM_MODE", "Eager", reads)(td::tensor(3.F)), {9}));
  CHECK(traced_with("TANDEM_MODE", "replay", reads).mode() == td::Mode::replay);
  check_error([&] { traced_with("TANDEM_MODE", "lazy", reads); },
              {"TANDEM_MODE", "lazy", "replay"});
}

TEST_CASE("TANDEM_CHECK_TRACES throws where a captured value has changed") {
  float rate = 0.5;
  Tensor offset = td::ones({2});
  bool squares = false;
  const Variable w{td::ones({2})};
  const auto traced = traced_with("TANDEM_CHECK_TRACES", "1", [&](const Tensor& x) {
    w.assign(w + 1);
    return (squares ? td::square(x) : td::abs(x)) * rate + offset;
  });
  const auto call = [&] { traced(td::ones({2})); };
  call();
  offset = td::ones({2});
  call();
  rate = 0.25;
  check_error(call, {"captured value has changed", "0.5", "0.25"});
  rate = 0.5;
  squares = true;
  check_error(call, {"other ops"});
  squares = false;
  offset = td::zeros({2});
  check_error(call, {"[1, 1]", "[0, 0]"});
  CHECK(same(w, {3, 3}));
}
