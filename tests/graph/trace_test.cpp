#include <thread>

#include "tandem/tests/support/checks.h"

TEST_CASE("a trace takes and returns tensors, Variables, numbers, vectors and tuples") {
  int runs = 0;
  const auto function = td::trace(
      [&](const Tensors& list, const std::tuple<Variable, float>& pair, const Tensor& absent) {
        ++runs;
        const auto& [variable, scale] = pair;
        variable.assign(variable + list[0]);
        return std::pair(Tensors{list[1] * scale, list[0]}, absent.defined());
      });
  const Variable a{td::zeros({1})};
  const Variable b{td::zeros({1})};
  const Tensors list{td::tensor({1.F}), td::tensor({2.F})};
  function(list, std::tuple(a, 3.F), Tensor());
  const auto [results, was_defined] = function(list, std::tuple(a, 3.F), Tensor());
  CHECK(same(td::concat({results[0], results[1], a}), {6, 1, 2}));
  CHECK_FALSE(was_defined);
  CHECK(runs == 1);
  function(list, std::tuple(a, 4.F), Tensor());
  CHECK(function.stats().last_retrace_reason.starts_with("argument 1 is a new number"));
  function(list, std::tuple(b, 4.F), Tensor());
  CHECK(function.stats().last_retrace_reason == "argument 1 is another Variable");
  CHECK(same(td::concat({a, b}), {3, 1}));
}

TEST_CASE("strides, threads and the trainable flag are in the trace key") {
  const Variable w{td::ones({2, 2})};
  const auto function = td::trace([&](const Tensor& x) {
    const td::Tape tape;
    return td::contiguous(x * w);
  });
  const Tensor x = td::tensor({1.F, 2.F, 3.F, 4.F}, {2, 2});
  function(x);
  CHECK(same(function(td::transpose(x)), {1, 3, 2, 4}));
  td::set_num_threads(3);
  function(x);
  w.set_trainable(false);
  function(x);
  CHECK(function.stats().traces == 4);
}

TEST_CASE("Variables can be swapped, and returned before and after a write") {
  const Variable a{td::tensor({1.F})};
  const Variable b{td::tensor({10.F})};
  const auto swap = td::trace([&] {
    const Tensor old = a;
    a.assign(b + 1);
    b.assign(old);
    return Tensors{old, a};
  });
  const Tensors first = swap();
  const Tensors second = swap();
  CHECK(same(td::concat({first[0], first[1], second[0], second[1], a, b}), {1, 11, 11, 2, 2, 11}));
}

TEST_CASE("a call that throws changes no Variable") {
  const Variable w{td::tensor({1.F, 2.F})};
  const auto step = td::trace([&](const Tensor& index) {
    w.assign(w * 2);
    return td::take(w, index);
  });
  CHECK(same(step(td::tensor({1})), {4}));
  check_error([&] { step(td::tensor({2})); }, {"take", "index 2"});
  CHECK(same(w, {2, 4}));
}

TEST_CASE("a traced function is inlined in another trace") {
  const auto inner = td::trace([](const Tensor& x) { return x * 2 + 1; });
  const auto outer = td::trace([&](const Tensor& x) { return inner(inner(x)); });
  CHECK(same(outer(td::ones({1})), {7}));
  CHECK(outer.stats().plan.kernels == 1);
  CHECK(inner.stats().traces == 0);
}

TEST_CASE("under a tape, a traced function gives eager's gradients from cached graphs") {
  const td::nn::Sequential model{td::nn::Conv2d(2, 3, 3), td::nn::BatchNorm2d(3), td::nn::ReLU(),
                                 td::nn::Flatten(), td::nn::Linear(12, 2)};
  const auto both = [&](const Tensor& x) { return std::tuple(model(x), td::argmax(x), x); };
  const auto traced = td::trace(both, {.poison_dead_memory = true});
  for (int call = 0; call < 3; ++call) {
    const Tensor x = td::randn({3, 2, 4, 4});
    const auto gradients = [&](const auto& function) {
      td::Tape tape;
      tape.watch(x);
      const auto [logits, index, same_x] = function(x);
      Tensors found = tape.gradient(td::sum(td::square(logits)) + td::sum(same_x),
                                    {x, model.parameters()[0], model.parameters()[2]});
      for (Tensor& gradient : found) gradient = td::flatten(gradient);
      return td::concat(found);
    };
    CHECK(relative_error(gradients(traced), gradients(both)) <= 1e-6);
  }
  CHECK(traced.stats().traces == 1);
}

TEST_CASE("a traced function runs op by op under nested tapes, or when a tape watches a capture") {
  const Tensor x = td::tensor({2.F});
  const auto cube = td::trace([](const Tensor& y) { return y * y * y; });
  const auto captures = td::trace([&](const Tensor& y) { return td::square(x) * y; });
  td::Tape outer;
  outer.watch(x);
  td::Tape inner;
  inner.watch(x);
  const Tensor slope = inner.gradient(cube(x), x);
  CHECK(same(outer.gradient(slope + captures(td::tensor({10.F})), x), {52}));
}

TEST_CASE("a function's traces share their packed weights") {
  const td::nn::Linear layer(512, 512);
  const auto function = td::trace(layer);
  function(td::ones({2, 512}));  // One row would need no packing.
  const size_t before = td::memory_stats().in_use_bytes;
  for (int batch = 1; batch <= 8; ++batch) function(td::ones({batch, 512}));
  CHECK(td::memory_stats().in_use_bytes < before + (size_t{512} * 512));
  layer.weight.assign(td::ones({512, 512}));
  for (const int batch : {3, 1})
    CHECK(td::min(function(td::ones({batch, 512}))).item<float>() > 511);
}

TEST_CASE("many threads may call one traced function") {
  const td::nn::Linear layer(8, 8);
  const Variable calls{td::zeros({}, td::i64)};
  const auto pure = td::trace(layer);
  const auto counting = td::trace([&] { calls.assign(calls + 1); });
  std::atomic<int> wrong = 0;
  std::vector<std::thread> threads;
  for (int index = 1; index <= 4; ++index) {
    threads.emplace_back([&, index] {
      td::set_num_threads(1);
      for (int i = 0; i < 200; ++i) {
        const Tensor x = td::randn({1 + (index % 2), 8});
        wrong += static_cast<int>(relative_error(pure(x), layer(x)) != 0);
        counting();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(wrong == 0);
  CHECK(same(calls, {800}));
}

TEST_CASE("a switch that is set inside a trace is set by every call") {
  const td::nn::Dropout dropout(1);
  const auto evaluate = td::trace([&](const Tensor& x) { return dropout.eval(), dropout(x); });
  for (int call = 0; call < 2; ++call) {
    dropout.train();
    CHECK(same(evaluate(td::ones({1})), {1}));
    CHECK_FALSE(dropout.is_training());
  }
}

TEST_CASE("misuse of a trace is explained, and leaves the thread usable") {
  const Tensor x = td::ones({2});
  check_error([&] { td::trace([](const Tensor& y) { return Variable(y).value(); })(x); },
              {"inside a trace", "create it outside"});
  check_error([&] { td::trace([](const Tensor& y) { return y + td::ones({3}); })(x); },
              {"add:", "f32[2]", "f32[3]"});
  Tensor leaked;
  td::trace([&](const Tensor& y) { leaked = y * 2; })(x);
  check_error([&] { leaked + 1; }, {"trace that has ended"});
  check_error([&] { td::trace([&](const Tensor& y) { return y + leaked; })(x); },
              {"trace that has ended"});
  CHECK(same(td::trace([](const Tensor& y) { return y * td::sum(td::ones({3})).item<float>(); })(x),
             {3, 3}));
}

TEST_CASE("a prelude value follows its Variables, however it combines them") {
  const Variable a{td::ones({2, 2})};
  const Variable b{td::ones({2, 2})};
  const auto function = [&](const Tensor& x) {
    return x * (a / td::sum(a)) + td::matmul(x, td::matmul(a, b));
  };
  const auto traced = td::trace(function);
  for (int version = 0; version < 4; ++version) {
    CHECK(relative_error(traced(td::ones({2, 2})), function(td::ones({2, 2}))) == 0);
    a.assign(td::rand({2, 2}));
    b.assign(td::rand({2, 2}));
  }
}

TEST_CASE("each thread's call draws from its own default generator") {
  const auto noise = td::trace([] { return td::rand({2}); });
  noise();
  std::thread([&] {
    td::manual_seed(7);
    CHECK(relative_error(noise(), td::rand({2}, td::f32, td::Generator(7))) == 0);
  }).join();
}

TEST_CASE("under a tape, a result that gets no gradient has no effect") {
  static constinit const td::Op no_rule =
      td::elementwise_op<1>("no_rule", [](auto x) { return x; });
  const Variable w{td::zeros({2})};
  const Variable backward_calls{td::zeros({})};
  const auto counted = [&](const Tensor& x) {
    return td::custom_gradient(
        {x}, [&] { return x; },
        [&](const Tensor& g) { return backward_calls.assign(backward_calls + 1), Tensors{g}; });
  };
  const auto traced = td::trace([&](int variant) {
    const Tensor norm = td::sqrt(td::sum(td::square(w)));  // Its slope at 0 is infinite.
    return std::pair(td::sum(variant == 2 ? counted(w) : w),
                     variant == 1 ? td::apply(no_rule, {norm}) : norm);
  });
  for (const int variant : {0, 1, 2, 2}) {
    td::Tape tape;
    CHECK(same(tape.gradient(traced(variant).first, w), {1, 1}));
  }
  CHECK(same(backward_calls, {2}));
}

TEST_CASE("an argument that is specialized is read on the host, and joins the key") {
  int64_t rows = 2;
  const auto folded = td::trace([](const Tensor& x, const Tensor& count) {
    return td::reshape(x + 1, {td::specialize(count).item<int64_t>(), -1});
  });
  const Tensor borrowed = td::from_buffer(&rows, {});
  for (const int64_t count : {2, 3, 2, 3}) {
    rows = count;
    CHECK(folded(td::zeros({6}), borrowed).shape() == Shape{count, 6 / count});
  }
  CHECK(folded.stats().traces == 2);
  CHECK(folded.stats().last_retrace_reason.find("read on the host") != std::string::npos);
}

TEST_CASE("a result and views of it are all right, whichever comes first") {
  for (const td::Mode mode : modes) {
    const auto traced = td::trace(
        [](const Tensor& x) {
          const Tensor y = td::cumsum(x, 0);
          const Tensor z = td::cumsum(y, 0);
          return Tensors{y, y[1], z[1], z};
        },
        mode);
    const Tensors results = traced(td::tensor({1.F, 2.F}));
    traced(td::tensor({5.F, 5.F}));
    CHECK(same(td::concat({results[0], td::stack({results[1], results[2]}, 0), results[3]}, 0),
               {1, 3, 3, 4, 1, 4}));
  }
}
