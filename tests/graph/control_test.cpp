// What loops and branches compute, and what they refuse.
#include <cmath>
#include <thread>

#include "tandem/tests/graph/control_support.h"

TEST_CASE("scan gives the last carry and the stacked ys of a plain loop") {
  const Tensor xs = td::randn({7, 3}, td::f64);
  const Tensors results = check_modes(
      [](const Tensors& in) {
        const auto [last, ys] = td::scan(
            [&](const Tensor& h, const Tensor& x) {
              return std::pair{td::tanh(h * in[1] + x), Tensors{h, td::sum(x)}};
            },
            td::zeros({3}, td::f64), in[0]);
        return Tensors{last, ys[0], ys[1]};
      },
      {xs, td::tensor(0.5)});
  Values h(3), before, sums(7);
  for (size_t i = 0; const double x : values(xs)) {
    before.push_back(h[i % 3]);
    h[i % 3] = std::tanh((h[i % 3] * 0.5) + x);
    sums[i++ / 3] += x;
  }
  CHECK(relative_error(values(results[0]), h) < 1e-14);
  CHECK(relative_error(values(results[1]), before) < 1e-14);
  CHECK(relative_error(values(results[2]), sums) < 1e-14);
  CHECK(results[1].shape() == Shape{7, 3});
}

TEST_CASE("a scan takes any structure, any length, and ys of any kind") {
  for (const int length : {0, 1, 2, 5}) {
    const Tensors results = check_modes(
        [&](const Tensors& in) {
          using Carry = std::tuple<Tensor, Tensors, int>;
          const auto [last, ys] = td::scan(
              [&](const Carry& carry) {
                const auto& [count, pair, step] = carry;
                return std::pair{Carry{count + step, {pair[1], pair[0]}, step},
                                 std::tuple{count > 1, Tensor(), in[0], td::ones({2}), pair[0]}};
              },
              Carry{index_of(0), {in[0], -in[0]}, 2}, length);
          const auto [flags, nothing, captured, constant, first] = ys;
          CHECK_FALSE(nothing.defined());
          return Tensors{std::get<0>(last), std::get<1>(last)[0], flags, captured, constant, first};
        },
        {td::tensor({1.F, 2.F, 3.F})});
    CHECK(same(results[0], {2.0 * length}));
    CHECK(values(results[1])[0] == (length % 2 == 0 ? 1 : -1));
    CHECK(results[2].spec() == td::Spec(td::boolean, {length}));
    CHECK(results[3].shape() == Shape{length, 3});
  }
  check_modes(
      [](const Tensors& in) {
        const auto doubled = [](const Tensors&, const Tensors& x) {
          return std::pair{Tensors(), Tensors{x[0] * 2, x[1]}};
        };
        return td::scan(doubled, {}, in).second;
      },
      {td::transpose(td::randn({3, 2, 4})), td::zeros({4, 0})});
}

TEST_CASE("a carry's strides may change") {
  check_modes(
      [](const Tensors& in) {
        const auto [last, ys] = td::scan(
            [](const Tensors& c) {
              const Tensor row = td::broadcast_to(td::sum(c[0], 0), {33, 33});
              return std::pair{Tensors{td::transpose(td::sin(c[0] + c[1])), row},
                               Tensors{td::transpose(c[0]), td::slice(c[1], 1, 0, 33, 2)}};
            },
            Tensors{td::transpose(in[0]), td::broadcast_to(td::tensor(1.F), {33, 33})}, 3);
        return Tensors{last[0], td::sum(last[1], 1), td::sum(ys[0], 1), ys[1]};
      },
      {td::randn({33, 33})});
}

TEST_CASE("while_loop and cond follow the values of each call") {
  for (const td::Mode mode : modes) {
    const auto collatz = td::trace(
        [](const Tensor& start) {
          const auto step = [](const Tensors& s) {
            const Tensor half = td::cast(s[0] / 2, td::i64);
            return Tensors{
                td::cond(
                    half * 2 == s[0], [&] { return half; }, [&] { return 3 * s[0] + 1; }),
                s[1] + 1};
          };
          return td::while_loop([](const Tensors& s) { return s[0] > 1; }, step,
                                {start, index_of(0)})[1];
        },
        mode);
    for (const auto& [start, steps] : {std::pair{1, 0.0}, {2, 1}, {6, 8}, {27, 111}})
      CHECK(same(collatz(index_of(start)), {steps}));
    CHECK(collatz.stats().traces <= 1);
  }
}

TEST_CASE("a body is traced once, into one node, and keeps its constants") {
  int runs = 0;
  const Tensor table = td::tensor({1.F, 2.F});
  const td::Graph graph = td::graph_of([&] {
    const auto step = [&](const Tensor& x) {
      ++runs;
      return std::pair{x * 0.5F + td::exp(table), std::tuple()};
    };
    return td::scan(step, td::ones({2}), 1'000'000'000).first;
  });
  td::verify(graph);
  CHECK(runs == 1);
  CHECK(to_string(graph) == R"(%0: f32[2] = constant
%1: f32[2] = scan(%0) length=1000000000 carries=1 sequences=0 reversed=0 map=0
  body 0:
    %0: f32[2] = argument 0
    %1: f32[] = constant 0.5
    %2: f32[2] = constant
    %3: f32[2] = multiply(%0, %1)
    %4: f32[2] = add(%3, %2)
    return(%4)
return(%1)
)");
  CHECK(to_dot(graph).find("multiply(%0, %1)\\l") != std::string::npos);
}

TEST_CASE("loops and branches nest, with Variables, draws and traced functions inside") {
  const Variable total(td::zeros({2}));
  const Variable log(td::zeros({12, 2}));
  const Variable position(index_of(0));
  const Variable rate(td::tensor(0.25F));
  const auto noisy = td::trace([&](const Tensor& x) { return x * rate + td::randn({2}); });
  const auto inner = [&](const Tensor& x) {
    const Tensor next = noisy(x);
    td::cond(
        td::sum(next) > 0, [&] { log.assign_slice(0, position, td::reshape(next, {1, 2})); },
        [&] { total.assign(total + td::rand({2})); });
    position.assign(position + 1);
    return std::pair{next, total};
  };
  check_modes(
      [&](const Tensors& in) {
        position.assign(index_of(0));
        const Tensor before = total;
        const auto [last, ys] =
            td::scan([&](const Tensor& x) { return td::scan(inner, x, 4); }, in[0], 3);
        const Tensor drawn =
            td::while_loop([](const Tensor&) { return td::rand({}) < 0.8; },
                           [&](const Tensor& x) { return x + td::rand({2}) + total; }, last);
        return Tensors{before, ys, drawn, td::rand({2})};
      },
      {td::ones({2})}, {total, log, position});
}

TEST_CASE("a loop's writes reach an UndoLog, and its Switches the signature") {
  const Variable count(td::tensor(0.F));
  const td::Switch doubles(false);
  const td::Switch has_run(false);
  for (const td::Mode mode : modes) {
    const auto counted = td::trace(
        [&](const Tensor& x) {
          td::UndoLog undo;
          td::scan(
              [&](const Tensor& c) {
                count.assign(count + (doubles.get() ? 2 * c : c));
                has_run.set(true);
                return std::pair{c, Tensor()};
              },
              x, 3);
          Tensor reached = count;
          for (const auto& [variable, before] : undo.take()) variable.assign(before);
          return reached;
        },
        mode);
    for (const bool value : {false, true, false}) {
      doubles.set(value);
      has_run.set(false);
      CHECK(same(counted(td::tensor(1.F)), {value ? 6.0 : 3.0}));
      CHECK((same(count, {0}) && has_run.get()));
    }
  }
  const auto flips = td::trace(
      [&](const Tensor& x) { td::cond(x > 0, [&] { doubles.set(!doubles.get()); }, [] {}); });
  check_error([&] { flips(td::tensor(1.F)); }, {"cond:", "Switch"});
}

TEST_CASE("a check that fails in a loop throws, though nothing is used, and changes no Variable") {
  for (const td::Mode mode : {td::Mode::replay, td::Mode::graph}) {
    const Variable rows(td::zeros({3}));
    const Variable calls(td::zeros({3}));
    const auto fill = td::trace(
        [&](const Tensor& places) {
          calls.assign(calls + 1);
          const auto step = [&](const Tensors& none, const Tensor& place) {
            rows.assign_slice(0, place, td::slice(calls, 0, 0, 1));
            return std::pair{none, none};
          };
          td::scan(step, {}, places);
        },
        mode);
    fill(td::tensor({0, 2}));
    check_error([&] { fill(td::tensor({1, 3})); }, {"offset 3"});
    CHECK((same(rows, {1, 0, 1}) && same(calls, {1, 1, 1})));

    const auto checks = td::trace(
        [&](const Tensor& place) {
          const auto check = [&] { td::take(rows, place); };
          const auto step = [&](const Tensors& none) {
            td::cond(place != 7, check, [] {});
            return std::pair{none, none};
          };
          td::scan(step, {}, 2);
        },
        mode);
    checks(index_of(1));
    checks(index_of(7));
    check_error([&] { checks(index_of(5)); }, {"take:", "index 5"});
  }
}

TEST_CASE("what a loop or a branch cannot do is the same error in every mode") {
  const auto refuses = [](const std::function<void(const Tensor&)>& call,
                          const std::vector<std::string>& parts) {
    for (const td::Mode mode : modes)
      check_error([&] { td::trace(call, mode)(td::ones({2})); }, parts);
  };
  const auto carrying = [](const std::function<Tensors(const Tensor&)>& next) {
    return [=](const Tensor& x) {
      td::scan([&](const Tensors& c) { return std::pair{next(c[0]), Tensor()}; }, {x}, 2);
    };
  };
  refuses(carrying([](const Tensor& c) { return Tensors{td::sum(c)}; }),
          {"scan:", "carry", "f32[2] before", "f32[] after"});
  refuses(carrying([](const Tensor& c) { return Tensors{c > 0}; }), {"scan:", "bool[2]"});
  refuses(carrying([](const Tensor& c) { return Tensors{c, c}; }), {"scan:", "other lists"});
  const auto keep = [](const Tensor& c, const Tensors&) { return std::pair{c, c}; };
  refuses([&](const Tensor& x) { td::scan(keep, x, {x, td::ones({3})}); }, {"scan:", "f32[3]"});
  refuses([&](const Tensor& x) { td::scan(keep, x, Tensors{td::sum(x)}); }, {"scan:", "axis 0"});
  refuses([&](const Tensor& x) { td::scan(keep, x, Tensors()); }, {"scan:", "no tensor"});
  refuses([](const Tensor& x) { td::scan([](const Tensor& c) { return std::pair{c, c}; }, x, -1); },
          {"scan:", "-1 steps"});
  const auto itself = [](const Tensor& s) { return s; };
  refuses(
      [&](const Tensor& x) { td::while_loop([](const Tensor& s) { return s > 0; }, itself, x); },
      {"while_loop:", "bool[2]", "one bool"});
  refuses(
      [](const Tensor& x) {
        td::while_loop([](const Tensor& s) { return td::sum(s) > 0; },
                       [](const Tensor& s) { return td::sum(s); }, x);
      },
      {"while_loop:", "carry"});
  refuses([](const Tensor& x) { td::cond(td::sum(x), [] {}, [] {}); }, {"cond:", "f32[]"});

  const auto differs = td::trace([](const Tensor& x) {
    return td::cond(td::sum(x) > 0, [&] { return x; }, [&] { return td::sum(x); });
  });
  check_error([&] { differs(td::ones({2})); }, {"cond:", "f32[2] in the first", "f32[]"});
  const auto leaks = td::trace([](const Tensor& x) {
    Tensor inside;
    td::cond(td::sum(x) > 0, [&] { inside = -x; }, [] {});
    return inside;
  });
  check_error([&] { leaks(td::ones({2})); }, {"has ended", "branch"});
  int64_t size = 0;
  const auto grows = [&](const Tensor& c) { return std::pair{c, td::ones({++size})}; };
  check_error([&] { td::scan(grows, td::ones({}), 2); }, {"scan:", "f32[1] at the first step"});
}

TEST_CASE("a retrace finds a changed constant in a body, and no other") {
  setenv("TANDEM_CHECK_TRACES", "1", 1);
  float rate = 2;
  const auto traced = td::trace([&](const Tensor& x) {
    const auto step = [&](const Tensor& c) { return std::pair{c * rate + td::ones({2}), c}; };
    return td::scan(step, x, 2).first;
  });
  unsetenv("TANDEM_CHECK_TRACES");
  traced(td::ones({2}));
  CHECK(same(traced(td::ones({2})), {7, 7}));
  rate = 3;
  check_error([&] { traced(td::ones({2})); }, {"a constant was"});
}

TEST_CASE("a loop is one event of a profile") {
  for (const td::Mode mode : {td::Mode::replay, td::Mode::graph}) {
    const auto traced = td::trace(
        [](const Tensor& x) {
          return td::scan([](const Tensor& c) { return std::pair{td::sin(c) + 1, Tensor()}; }, x,
                          99)
              .first;
        },
        mode, {.fuse_loops = false});
    const Tensor x = td::ones({4});
    const td::Profiler profiler;
    traced(x);
    REQUIRE(profiler.events().size() == 1);
    CHECK(profiler.events()[0].op == std::string("scan"));
    CHECK(profiler.events()[0].work.flops >= 99 * 4);
  }
}

TEST_CASE("a trace goes on as it was after a body has thrown") {
  const Variable count(td::tensor(0.F));
  const auto traced = td::trace([&](const Tensor& x) {
    td::Tape tape;
    tape.watch(x);
    const auto step = [&](const Tensor& c) {
      count.assign(count + 1);
      return std::pair{td::sum(c * x), c};
    };
    check_error([&] { td::scan(step, x, 2); }, {"scan:"});
    return tape.gradient(td::scan(step, td::sum(x), 2).first, x);
  });
  CHECK(same(traced(td::ones({2})), {12, 12}));
  CHECK(same(count, {2}));
}

TEST_CASE("threads and queues share one compiled loop") {
  const auto traced = td::trace([](const Tensor& x) {
    const auto step = [](const Tensors& c) { return std::pair{Tensors{c[1], c[0] + c[1]}, c[0]}; };
    return td::scan(step, {x, x}, 7).second;
  });
  std::array<bool, 3> are_right{};
  {
    std::array<std::jthread, 3> threads;
    for (int i = 0; i < 3; ++i) {
      threads[i] = std::jthread([&, i] {
        std::optional<td::AsyncScope> queued;
        if (i == 0) queued.emplace();
        const double x = i + 1;
        are_right[i] = true;
        for (int call = 0; call < 200; ++call)
          are_right[i] &= same(traced(td::tensor(x)), {x, x, 2 * x, 3 * x, 5 * x, 8 * x, 13 * x});
      });
    }
  }
  CHECK(are_right == std::array{true, true, true});
}
