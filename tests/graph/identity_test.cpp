// What a tape takes a tensor to be is the same in every mode.
#include "tandem/tests/support/checks.h"

namespace {

// The gradient of `a + 10 * b` with respect to `a`, on a new tape: 11 if they are one tensor.
double weight_of(const Tensor& a, const Tensor& b) {
  td::Tape tape;
  tape.watch(a);
  return values(tape.gradient(td::sum(a + 10 * b), a))[0];
}

}  // namespace

TEST_CASE("no gradient passes through a Variable, and each read is a tensor of its own") {
  for (const td::Mode mode : modes) {
    const Variable held(td::zeros({2}), false);
    const auto through = [&](const Tensor& x) {
      td::Tape tape;
      tape.watch(x);
      held.assign(x * td::tensor({2.F, 3.F}));
      return tape.gradient(td::sum(held), x);
    };
    CHECK(same(td::trace(through, mode)(td::ones({2})), {0, 0}));
    const auto read = td::trace([&] { return held.value(); }, mode);
    CHECK(weight_of(read(), read()) == 1);
    CHECK(weight_of(read(), held) == 1);
    const Tensor assigned = td::trace(
        [&] {
          const Tensor next = held + 1;
          return held.assign(next), next;
        },
        mode)();
    CHECK(weight_of(assigned, held) == 1);
  }
}

TEST_CASE("each result of each call is a tensor of its own") {
  const Variable w(td::ones({1}));
  const Tensor x = td::tensor({3.F});
  for (const td::Mode mode : modes) {
    const auto constant = td::trace([](const Tensor& y) { return td::ones_like(y); }, mode);
    CHECK(weight_of(constant(x), constant(x)) == 1);
    const auto folded = td::trace([&] { return w * 2; }, mode);
    CHECK(weight_of(folded(), folded()) == 1);
    const auto [a, b] =
        td::trace([](const Tensor& y) { return std::pair(td::tanh(y), td::tanh(y)); }, mode)(x);
    CHECK(weight_of(a, b) == 1);
    CHECK(weight_of(x, td::trace(td::stop_gradient, mode)(x)) == 1);
  }
}

TEST_CASE("a result that is an argument, a capture or another result stays that tensor") {
  const Tensor x = td::tensor({3.F});
  const Tensor captured = td::tensor({4.F});
  for (const td::Mode mode : modes) {
    const auto function = td::trace(
        [&](const Tensor& first, const Tensor& second) {
          const Tensor doubled = first * 2;
          return Tensors{second, captured, doubled, doubled};
        },
        mode);
    function(x, x);
    const Tensor y = td::tensor({5.F});
    const Tensors results = function(x, y);
    CHECK(weight_of(y, results[0]) == 11);
    CHECK(weight_of(captured, results[1]) == 11);
    CHECK(weight_of(results[2], results[3]) == 11);
  }
}

TEST_CASE("a tape inside a trace sees where an argument is another, or a capture") {
  const Tensor x = td::tensor({3.F});
  const Tensor y = td::tensor({3.F});
  const Tensor captured = td::tensor({3.F});
  for (const td::Mode mode : modes) {
    const auto slope = td::trace(
        [&](const Tensor& a, const Tensor& b) {
          td::Tape tape;
          tape.watch(a);
          return tape.gradient(a + 10 * b + 100 * captured, a);
        },
        mode);
    CHECK(same(td::concat({slope(x, y), slope(x, x), slope(captured, x), slope(y, x), slope(y, y)}),
               {1, 11, 101, 1, 11}));
    CHECK(slope.stats().traces == (is_traced(mode) ? 3 : 0));

    td::Tape outer;
    outer.watch(x);
    const auto product =
        td::trace([](const Tensor& a, const Tensor& b) { return a * td::specialize(b); }, mode);
    CHECK(same(outer.gradient(product(x, x) + product(x, y) + product(y, x), x), {12}));
  }
}

TEST_CASE("a gradient may run from one result of a traced call to another") {
  const Tensor x = td::tensor({1.F});
  for (const td::Mode mode : modes) {
    const auto function = td::trace(
        [](const Tensor& input) {
          const Tensor hidden = 2 * input;
          return std::pair(hidden, 3 * hidden);
        },
        mode);
    for (const bool asks_for_x : {false, true}) {
      td::Tape tape;
      tape.watch(x);
      const auto [h, y] = function(x);
      const Tensor found =
          asks_for_x ? td::concat(tape.gradient(y + 10 * h, {h, y, x})) : tape.gradient(y, h);
      CHECK(same(found, asks_for_x ? Values{13, 1, 26} : Values{3}));
    }
    CHECK(function.stats().op_by_op_calls == 0);
  }
}

TEST_CASE("an optimizer leaves a weight that the loss does not depend on") {
  for (const td::Mode mode : modes) {
    for (const bool traces_the_step : {false, true}) {
      const Variable a(td::ones({1}));
      const Variable b(td::ones({1}));
      const td::nn::AdamW optimizer({a, b}, 0.1, {.weight_decay = 0.5});
      const auto model =
          td::trace([&](const Tensor& x) { return std::pair(td::sum(a * x), b * x); }, mode);
      const auto step = [&](const Tensor& x) {
        td::Tape tape;
        const auto [loss, logged] = model(x);
        optimizer.minimize(tape, loss);
        return logged;
      };
      td::trace(step, traces_the_step ? mode : td::Mode::eager)(td::ones({1}));
      CHECK(relative_error(values(a), {0.85}) < 1e-6);
      CHECK(same(b, {1}));
    }
  }
}

TEST_CASE("a call that runs op by op says why, and any other error in a gradient is thrown") {
  const Variable w(td::ones({1}));
  const auto with_backward = [&](Tensor (*backward)(const Tensor&)) {
    return td::trace([&w, backward] {
      return td::custom_gradient(
          {w}, [&] { return w * 2; }, [=](const Tensor& g) { return Tensors{backward(g)}; });
    });
  };
  td::Tape tape;
  const auto broken = with_backward([](const Tensor& g) { return td::reshape(g, {7}); });
  check_error([&] { broken(); }, {"reshape"});
  const auto reads = with_backward([](const Tensor& g) { return g * 2 * g.item<float>(); });
  CHECK(same(tape.gradient(reads(), w), {2}));
  CHECK(reads.stats().op_by_op_calls == 1);
  CHECK(reads.stats().last_op_by_op_reason.find("no values to read") != std::string::npos);
}

TEST_CASE("a tape from outside cannot watch inside a trace") {
  td::Tape tape;
  const auto square = td::trace([&](const Tensor& x) { return tape.watch(x), x * x; });
  check_error([&] { square(td::ones({1})); }, {"watch", "outside this trace"});
}

TEST_CASE("a custom gradient reads a Variable when the gradient is taken") {
  for (const td::Mode mode : modes) {
    const Variable strength(td::ones({1}), false);
    const auto reversal = td::trace(
        [&](const Tensor& x) {
          return td::custom_gradient(
              {x}, [&] { return x * strength; },
              [&](const Tensor& g) { return Tensors{-g * td::square(strength)}; });
        },
        mode);
    for (const double later : {2, 3}) {
      const Tensor x = td::ones({1});
      td::Tape tape;
      tape.watch(x);
      const Tensor y = reversal(x);
      strength.assign(td::full({1}, later));
      CHECK(same(tape.gradient(y, x), {-later * later}));
    }
    CHECK(reversal.stats().op_by_op_calls == 0);
  }
}

TEST_CASE("a custom gradient that ignores its upstream counts only if its result is used") {
  for (const td::Mode mode : modes) {
    const auto both = td::trace(
        [](const Tensor& x) {
          const auto backward = [x](const Tensor&) { return Tensors{x * 100}; };
          return std::pair(td::custom_gradient({x}, [&] { return x; }, backward), 2 * x);
        },
        mode);
    for (const bool uses_first : {false, true}) {
      const Tensor x = td::ones({1});
      td::Tape tape;
      tape.watch(x);
      const auto [a, b] = both(x);
      CHECK(same(tape.gradient(uses_first ? a + b : b, x), {uses_first ? 102. : 2.}));
    }
  }
}

TEST_CASE("a custom gradient may list a capture that no op reads, and use a Switch") {
  for (const td::Mode mode : modes) {
    const Tensor captured = td::ones({1});
    const td::Switch is_doubled(false);
    const auto with_backward = [&](bool lists_capture) {
      return td::trace(
          [&, lists_capture](const Tensor& x) {
            const auto backward = [&, lists_capture](const Tensor& g) {
              return Tensors{!lists_capture && is_doubled.get() ? 6 * g : 3 * g};
            };
            return td::custom_gradient({lists_capture ? captured : x}, [&] { return x; }, backward);
          },
          mode);
    };
    for (const bool lists_capture : {true, false}) {
      const Tensor x = td::ones({1});
      const Tensor& source = lists_capture ? captured : x;
      td::Tape tape;
      tape.watch(source);
      const auto function = with_backward(lists_capture);
      const Tensor y = function(x);
      is_doubled.set(!lists_capture);
      CHECK(same(tape.gradient(y, source), {lists_capture ? 3. : 6.}));
    }
  }
}

TEST_CASE("a function may unfreeze a weight while it uses it") {
  for (const td::Mode mode : modes) {
    const Variable w(td::tensor({2.F}), false);
    const auto square = td::trace(
        [&] {
          w.set_trainable(true);
          const Tensor y = w * w;
          return w.set_trainable(false), y;
        },
        mode);
    td::Tape tape;
    CHECK(same(tape.gradient(square(), w), {4}));
  }
}

TEST_CASE("a tape that opens after a traced call gets no silent zero from its gradient") {
  const Tensor x = td::tensor({3.F});
  for (const bool goes_through : {false, true}) {
    td::Tape first;
    first.watch(x);
    const Tensor y = td::trace([](const Tensor& z) { return z * z; })(x);
    td::Tape second;
    second.watch(x);
    const Tensor slope = first.gradient(y, x);
    if (goes_through) {
      check_error([&] { second.gradient(slope, x); }, {"open both tapes"});
    } else {
      CHECK(same(second.gradient(x * td::stop_gradient(slope), x), {6}));
    }
  }
}
