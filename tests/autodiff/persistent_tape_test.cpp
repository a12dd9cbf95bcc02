#include "tandem/tests/support/checks.h"

TEST_CASE("a persistent tape differentiates its own gradients, to any order") {
  for (const td::Mode mode : modes) {
    const auto fourth_power = td::trace([](const Tensor& x) { return td::square(x * x); }, mode);
    const auto derivatives = [&](const Tensor& x) {
      td::Tape tape{td::persistent};
      tape.watch(x);
      Tensors found{fourth_power(x)};
      for (int order = 1; order <= 5; ++order) found.push_back(tape.gradient(found.back(), x));
      found.push_back(tape.gradient(tape.gradient(x * x, x) * x, x));
      found.push_back(tape.gradient(found[1] * found[2], found[1]));
      return td::concat(found);
    };
    const Values expected{16, 32, 48, 48, 24, 0, 8, 48};
    CHECK(same(derivatives(td::tensor({2.F})), expected));
    CHECK(same(td::trace(derivatives, mode)(td::tensor({2.F})), expected));
  }
}

TEST_CASE(
    "a persistent tape's gradient of a gradient reaches Variables, captures and outer tapes") {
  const Variable w(td::tensor({3.0}));
  const Tensor x = td::tensor({2.0});
  td::Tape outer;
  td::Tape tape{td::persistent};
  tape.watch(x);
  const Tensor squared = td::custom_gradient(
      {x}, [&] { return x * x; }, [=](const Tensor& g) { return Tensors{2 * x * g}; });
  const Tensor slope = tape.gradient(squared * w * w, x);  // 2 x w^2
  const Tensor constant = [&] {
    const td::NoGrad no_grad;
    CHECK(same(td::concat(tape.gradient(slope, {x, w})), {18, 24}));
    return tape.gradient(squared, x);
  }();
  CHECK(same(tape.gradient(constant * x, x), {4}));
  CHECK(same(outer.gradient(tape.gradient(slope, x), w), {12}));
}

TEST_CASE("a persistent tape's memory does not grow with the gradients taken") {
  const Variable w(td::ones({1 << 16}));
  const Tensor x = td::ones({1});
  td::Tape tape{td::persistent};
  tape.watch(x);
  const Tensor y = td::sum(td::tanh(td::tanh(w * x) * w));
  const size_t before = td::memory_stats().in_use_bytes;
  for (int row = 0; row < 50; ++row) tape.gradient(y * row, x);
  CHECK(td::memory_stats().in_use_bytes < before + (1 << 20));
}

TEST_CASE("a persistent tape refuses to repeat a custom gradient that has state") {
  const Variable calls(td::zeros({1}), false);
  const Tensor x = td::tensor({3.F});
  td::Tape tape{td::persistent};
  tape.watch(x);
  const auto slope_with = [&](bool counts) {
    const auto backward = [&, counts](const Tensor& g) {
      if (counts) calls.assign(calls + 1);
      return Tensors{2 * g * x};
    };
    return tape.gradient(td::custom_gradient({x}, [&] { return x * x; }, backward), x);
  };
  CHECK(same(tape.gradient(slope_with(false), x), {2}));
  check_error([&] { tape.gradient(slope_with(true), x); }, {"nest two tapes"});
  CHECK(same(calls, {1}));
}

TEST_CASE("one gradient of a persistent tape depends on another of the same pass") {
  const Tensor x = td::tensor({2.F});
  td::Tape tape{td::persistent};
  tape.watch(x);
  const Tensor h = x * x;
  const Tensors slopes = tape.gradient(h * h, {h, x});
  CHECK(same(tape.gradient(slopes[1], slopes[0]), {4}));
  CHECK(same(tape.gradient(slopes[1], x), {48}));
  CHECK(same(tape.gradient(tape.gradient(slopes[1], x), x), {48}));
}
