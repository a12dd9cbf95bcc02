#include <thread>

#include "tandem/tests/support/checks.h"

TEST_CASE("a tape sums over reads, and keeps apart Variables that share a tensor") {
  const Tensor shared = td::tensor({3.F});
  const Variable a{shared};
  const Variable b{shared};
  const Variable unused{shared};
  td::Tape tape;
  const Tensors found = tape.gradient(a * a.value() + 5 * b + shared, {a, b, unused});
  CHECK(same(td::concat(found), {6, 5, 0}));
}

TEST_CASE("a later assign changes no tape") {
  const Variable w{td::tensor({2.F})};
  td::Tape tape;
  const Tensor y = td::square(w);
  w.assign_slice(0, 0, td::tensor({100.F}));
  CHECK(same(tape.gradient(y, w), {4}));
}

TEST_CASE("nested tapes give a third derivative") {
  const Variable x{td::tensor({2.0})};
  td::Tape third;
  td::Tape second;
  td::Tape first;
  const Tensor slope = first.gradient(td::pow(x, 4), x);
  const Tensor curvature = second.gradient(slope, x);
  CHECK(same(td::concat({slope, curvature, third.gradient(curvature, x)}), {32, 48, 48}));
}

TEST_CASE("NoGrad and stop_gradient hide ops, and intermediates can be sources") {
  const Tensor x = td::tensor({3.F});
  td::Tape tape;
  tape.watch(x);
  const Tensor hidden = [&] {
    const td::NoGrad no_grad;
    return x * x;
  }();
  const Tensor doubled = x * 2;
  CHECK(same(td::concat(tape.gradient(doubled * hidden + td::stop_gradient(x) * x, {x, doubled})),
             {21, 9}));
}

TEST_CASE("a tape saves only what its rules read, and frees it as it goes") {
  const Tensor x = td::ones({1 << 18});
  const auto megabytes = [before = td::memory_stats().in_use_bytes] {
    return (td::memory_stats().in_use_bytes + 500'000 - before) >> 20U;
  };
  td::Tape tape;
  tape.watch(x);
  const Tensor y = td::sum(td::exp((x + 1) * 2 - 4));
  CHECK(megabytes() == 1);  // The output of exp.
  tape.gradient(y, x);
  CHECK(megabytes() == 0);
}

TEST_CASE("the gradients of many slices are summed in one pass over their source") {
  const Tensor x = td::ones({200, 3});
  td::Graph graph;
  const auto gradient = td::trace(
      [](const Tensor& rows) {
        td::Tape tape;
        tape.watch(rows);
        Tensor total = td::zeros({1, 3});
        for (int i = 0; i < 200; ++i) total += td::square(td::slice(rows, 0, i, i + 1)) * i;
        return tape.gradient(td::sum(total), rows);
      },
      keeping(graph));
  CHECK(same(td::slice(gradient(x), 0, 7, 8), {14, 14, 14}));
  CHECK(std::ranges::count_if(graph.nodes, [&](const td::Node& node) {
          return graph.values[node.outputs[0]].numel() == 600;
        }) == 1);
}

TEST_CASE("a custom gradient replaces the recorded one in every mode") {
  const auto rounded_slope = [](const Tensor& x) {
    td::Tape tape;
    tape.watch(x);
    const Tensor y = td::custom_gradient(
        {x}, [&] { return td::floor(x); }, [=](const Tensor& g) { return Tensors{g * x}; });
    return td::concat({y, tape.gradient(td::sum(y * 2), x)});
  };
  for (const td::Mode mode : modes)
    CHECK(same(td::trace(rounded_slope, mode)(td::tensor({1.5F})), {1, 3}));
}

TEST_CASE("the gradient checker finds a wrong rule") {
  const auto wrong = [](const Tensors& x) {
    return td::custom_gradient(
        x, [&] { return x[0] * 2; }, [](const Tensor& g) { return Tensors{g * 2.001}; });
  };
  check_error([&] { td::check_gradients(wrong, {td::ones({2})}); },
              {"element 0 of input 0", "finite differences"});
}

TEST_CASE("gradients at kinks follow PyTorch") {
  const auto slope = [](Tensor (*function)(const Tensor&)) {
    const Variable x{td::tensor({0.F, 1.F})};
    td::Tape tape;
    return values(tape.gradient(td::sum(function(x)), x));
  };
  CHECK(slope(td::relu) == Values{0, 1});
  CHECK(slope(td::abs) == Values{0, 1});
  CHECK(slope([](const Tensor& x) { return td::maximum(x, 0); }) == Values{0.5, 1});
  CHECK(slope([](const Tensor& x) { return td::clip(x, 0, 1); }) == Values{1, 1});
  CHECK(slope([](const Tensor& x) { return td::pow(x, 0); }) == Values{0, 0});
  CHECK(slope(td::softplus)[0] == 0.5);
}

TEST_CASE("two threads may tape the same tensor") {
  const Tensor x = td::tensor({3.F});
  std::array<float, 2> totals{};
  const auto work = [&](int index) {
    for (int i = 0; i < 2000; ++i) {
      td::Tape tape;
      tape.watch(x);
      totals[index] += tape.gradient(x * x * (index + 1), x).item<float>();
    }
  };
  std::thread other(work, 1);
  work(0);
  other.join();
  CHECK(totals == std::array{12000.F, 24000.F});
}

TEST_CASE("misuse of a tape is explained") {
  static constinit const td::Op no_rule =
      td::elementwise_op<1>("no_rule", [](auto x) { return x; });
  const Variable w{td::ones({2})};
  const Variable frozen{td::ones({2}), false};
  const Tensor early = td::sum(w);
  td::Tape tape;
  const Tensor y = td::sum(td::apply(no_rule, {w * frozen}));
  check_error([&] { tape.gradient(w * 2, w); }, {"f32[2]", "sum or mean"});
  check_error([&] { tape.gradient(early, w); }, {"open the tape first"});
  check_error([&] { tape.gradient(y, early); }, {"tape.watch"});
  check_error([&] { tape.gradient(y, frozen); }, {"set_trainable"});
  check_error([&] { tape.watch(td::tensor({1})); }, {"i32[1]", "float"});
  check_error([&] { tape.gradient(y, w); }, {"no_rule has no gradient rule"});
  check_error([&] { tape.gradient(y, w); }, {"td::persistent"});
}
