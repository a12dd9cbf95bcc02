// Faults that users of other runtimes have met. Many show only on a later call, so each runs
// several times, in every mode.
#include <pthread.h>

#include <cmath>

#include "tandem/tests/support/checks.h"

namespace {

template <class Function>
void check_in_every_mode(const Function& function, const Tensor& input, const Values& expected) {
  for (const td::Mode mode : modes) {
    const auto traced = td::trace(function, mode, {.poison_dead_memory = true});
    for (int call = 0; call < 4; ++call) CHECK(same(traced(input), expected));
  }
}

Tensor pixel(float value) { return td::full({1, 1, 1, 1}, value); }

}  // namespace

TEST_CASE("the next call does not overwrite a result") {
  for (const td::Mode mode : modes) {
    const auto total = td::trace([](const Tensor& x) { return td::sum(x); }, mode);
    Tensors kept;
    for (int i = 1; i <= 4; ++i) kept.push_back(total(td::full({2}, i)));
    CHECK(same(td::stack(kept), {2, 4, 6, 8}));
  }
}

TEST_CASE("the learning rate and the step count are not frozen") {
  for (const td::Mode mode : modes) {
    const Variable w{td::ones({})};
    const Variable v{td::zeros({})};
    const td::nn::SGD sgd({w}, 0.1);
    const td::nn::Adam adam({v}, 0.1);
    const auto step = td::trace(
        [&](const Tensor& gradient) { sgd.step({gradient}), adam.step({gradient}); }, mode);
    for (int call = 0; call < 4; ++call) {
      step(td::ones({}));
      sgd.set_learning_rate(0.01);
      CHECK(relative_error(values(td::stack({w, v})), {0.9 - (0.01 * call), -0.1 * (call + 1)}) <=
            1e-6);
    }
    CHECK(step.stats().traces <= 1);
  }
}

TEST_CASE("random state is neither frozen nor reordered") {
  const auto draw = [] {
    const Tensor a = td::rand({3});
    td::rand({3});
    return td::stack({a, td::rand({3})});
  };
  td::manual_seed(5);
  const Tensors expected{draw(), draw()};
  CHECK(relative_error(expected[0], expected[1]) > 0);
  CHECK(relative_error(td::slice(expected[0], 0, 0, 1), td::slice(expected[0], 0, 1, 2)) > 0);
  const auto traced = td::trace(draw);
  for (int call = 0; call < 4; ++call) {
    if (call % 2 == 0) td::manual_seed(5);
    CHECK(relative_error(traced(), expected[call % 2]) == 0);
  }
}

TEST_CASE("tracing repeats no side effect, and batch norm keeps one convention") {
  for (const td::Mode mode : modes) {
    const td::nn::BatchNorm norm(1, {.eps = 0});
    const auto traced = td::trace(norm, mode);
    for (const Values& statistics :
         {Values{0.2, 1.1}, {0.38, 1.19}, {0.542, 1.271}, {0.6878, 1.3439}}) {
      CHECK(same(traced(td::tensor({1.F, 3.F}, {2, 1})), {-1, 1}));
      CHECK(relative_error(values(td::concat({norm.running_mean, norm.running_var})), statistics) <=
            1e-6);
    }
    check_error([&] { traced(td::ones({1, 1})); }, {"f32[1,1]", "larger batch"});
  }
}

TEST_CASE("train and eval are in the trace key") {
  const td::nn::Dropout dropout(0.5);
  const auto traced = td::trace(dropout);
  for (int call = 0; call < 4; ++call) {
    dropout.train(call % 2 == 0);
    const Tensor y = traced(td::ones({1000}));
    CHECK(same(td::stack({td::min(y), td::max(y)}), call % 2 == 0 ? Values{0, 2} : Values{1, 1}));
  }
  CHECK(traced.stats().traces == 2);
}

TEST_CASE("folded, packed and cast weights do not go stale") {
  const ScratchFolder folder;
  for (const td::Mode mode : modes) {
    const td::nn::Conv2d conv(1, 1, 1, {.bias = false});
    const td::nn::BatchNorm norm(1, {.eps = 0});
    norm.eval();
    const auto traced = td::trace(
        [&](const Tensor& x) {
          return td::concat(
              {norm(conv(x)), td::conv2d(td::cast(x, td::f16), td::cast(conv.weight, td::f16))});
        },
        mode);
    for (const float weight : {2.F, 5.F}) {
      td::save_safetensors(folder / "w", {{{"weight", pixel(weight)}}});
      td::load_weights(conv, folder / "w");
      CHECK(same(traced(pixel(3)), {3 * weight, 3 * weight}));
      conv.weight.assign_slice(0, 0, pixel(-weight));  // In place.
      CHECK(same(traced(pixel(3)), {-3 * weight, -3 * weight}));
      td::trace([&](const Tensor& x) { conv.weight.assign(conv.weight * x); })(
          pixel(2));  // In place, by a graph.
      CHECK(same(traced(pixel(3)), {-6 * weight, -6 * weight}));
    }
  }
}

TEST_CASE("a host read does not become a constant") {
  const auto traced =
      td::trace([](const Tensor& x) { return td::sum(x).item<float>() > 0 ? x : -x; });
  for (const float x : {1.F, -2.F})
    check_error([&] { traced(td::tensor({x})); }, {"item:", "traced f32[]", "td::where"});
}

TEST_CASE("caches stay bounded, and one warning names the argument that changes") {
  std::vector<std::string> warnings;
  const td::WarningHandler before =
      td::set_warning_handler([&](const std::string& text) { warnings.push_back(text); });
  const auto traced = td::trace([](int, const Tensor& x) { return td::sum(x); });
  for (int length = 1; length <= 5000; ++length)
    REQUIRE(traced(0, td::ones({length})).item<int>() == length);
  td::set_warning_handler(before);
  CHECK(traced.stats().cached == 128);
  REQUIRE(warnings.size() == 1);
  CHECK(warnings[0].find("argument 1 was f32[9] and is f32[10]") != std::string::npos);

  traced(0, td::ones({7}));
  const td::MemoryStats steady = td::memory_stats();
  for (int call = 0; call < 10'000; ++call) traced(0, td::ones({7}));
  CHECK(traced.stats().traces == 5001);
  CHECK(td::memory_stats().system_allocations <= steady.system_allocations + 2);
}

TEST_CASE("no pass uses algebra that floats do not obey") {
  const auto function = [](const Tensor& one) {
    const Tensor infinite = one * inf;
    return td::concat({td::log(td::exp(one * 89)), td::exp(one * 100) * td::exp(one * -200),
                       infinite * 0, td::subtract(infinite, infinite),
                       td::log(td::pow(one * 0, 0))});
  };
  check_in_every_mode(function, td::ones({1}),
                      {HUGE_VAL, not_a_number, not_a_number, not_a_number, 0});
}

TEST_CASE("fusion skips no rounding") {
  check_in_every_mode([](const Tensor& x) { return (x + 1) - x; }, td::full({1}, 2048, td::f16),
                      {0});
  check_in_every_mode([](const Tensor& x) { return td::cast(td::cast(x, td::f16), td::f32); },
                      td::full({1}, 2049), {2048});
  check_in_every_mode([](const Tensor& x) { return td::sum(x / 3 == td::max(x / 3)); },
                      td::cast(td::tensor({1, 7}), td::bf16), {1});
}

TEST_CASE("no op swallows NaN") {
  const Tensor bad = pixel(not_a_number);
  check_in_every_mode(td::relu, bad, {not_a_number});
  check_in_every_mode(
      [](const Tensor& x) {
        return td::concat({td::maximum(x, 1), td::maximum(1, x), td::minimum(1, x)});
      },
      bad, Values(3, not_a_number));
  for (const int64_t groups : {1, 16}) {  // The second goes to oneDNN, if it is there.
    const Tensor w = td::ones({16, 16 / groups, 1, 1});
    check_in_every_mode(
        [&](const Tensor& x) { return td::relu(td::conv2d(x, w, {}, {.groups = groups})); },
        td::full({1, 16, 1, 1}, not_a_number), Values(16, not_a_number));
  }
  const auto pool = [](const Tensor& x) { return td::max_pool2d(td::reshape(x, {1, 1, 2, 2}), 2); };
  check_in_every_mode(pool, td::tensor({not_a_number, 1.F, 2.F, 3.F}), {not_a_number});
  check_in_every_mode(pool, td::tensor({1.F, not_a_number, 2.F, 3.F}), {not_a_number});
  check_in_every_mode(pool, td::full({4}, -inf), {-HUGE_VAL});
}

TEST_CASE("convolution keeps the kind of its result") {
  check_in_every_mode([](const Tensor& x) { return td::conv2d(x, td::ones({1, 1, 1, 3})); },
                      td::tensor({1.F, inf, 1.F, 1.F}, {1, 1, 1, 4}), {HUGE_VAL, HUGE_VAL});
  const Tensor w = td::pow(10, td::rand({4, 4, 3, 3}) * 16 - 8);
  check_in_every_mode([&](const Tensor& x) { return td::any(td::conv2d(x, w) < 0); },
                      td::relu(td::randn({1, 4, 9, 9})), {0});
}

TEST_CASE("the branch not taken gives a NaN gradient, unless its input is masked") {
  const auto function = [](const Tensor& x) {
    td::Tape tape{td::persistent};
    tape.watch(x);
    const Tensor plain = td::where(x > 0, td::sqrt(x), x);
    const Tensor masked = td::where(x > 0, td::sqrt(td::where(x > 0, x, 1)), x);
    return td::concat({plain, tape.gradient(plain, x), tape.gradient(masked, x)});
  };
  check_in_every_mode(function, td::tensor({-4.F}), {-4, not_a_number, 1});
}

TEST_CASE("the plan frees no buffer that a view still uses") {
  const auto function = [](const Tensor& x) {
    const Tensor view = td::transpose(x + 1);
    return view + (2 * x + 1);
  };
  const Tensor x = td::tensor({1.F, 2.F, 3.F, 4.F}, {2, 2});
  check_in_every_mode(function, x, {5, 9, 10, 14});
  CHECK(same(td::trace(function, {.fuse_elementwise = false, .poison_dead_memory = true})(x),
             {5, 9, 10, 14}));
  CHECK(same(td::trace(function, {.plan_memory = false, .poison_dead_memory = true})(x),
             {5, 9, 10, 14}));
}

TEST_CASE("a million ops deep fit on a small stack") {
  const auto run = [](void*) -> void* {
    const auto chain = [](Tensor y) {
      for (int i = 0; i < 1'000'000; ++i) y += 1;
      return y;
    };
    const Variable x{td::zeros({})};
    {
      const td::Tape dropped;
      chain(x);
    }
    {
      td::Tape tape;
      CHECK(same(tape.gradient(chain(x), x), {1}));
    }
    CHECK(same(td::trace(chain)(x.value()), {1e6}));
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, size_t{512} * 1024);
  pthread_t thread{};
  REQUIRE(pthread_create(&thread, &attributes, run, nullptr) == 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

TEST_CASE("ten training steps agree between the modes") {
  const td::nn::Sequential original = td::zoo::cnn();
  std::vector<Tensors> runs;
  for (const td::Mode mode : modes) {
    td::manual_seed(1);
    const td::nn::Sequential model{original.clone(), td::nn::Dropout(0.1)};
    const td::nn::SGD sgd(model.parameters(), 0.01, {.momentum = 0.9});
    const auto step = td::trace(
        [&](const Tensor& x, const Tensor& labels) {
          td::Tape tape;
          Tensor loss = td::cross_entropy(model(x), labels);
          sgd.minimize(tape, loss);
          return loss;
        },
        mode, {.poison_dead_memory = true});
    Tensors& seen = runs.emplace_back();
    for (int i = 0; i < 10; ++i) {
      const Tensor x = td::randn({8, 1, 28, 28});
      seen.push_back(step(x, td::randint(0, 10, {8})));
    }
    for (const auto& entry : model.state()) seen.push_back(entry.variable);
  }
  for (size_t i = 0; i < runs[0].size(); ++i) CHECK(relative_error(runs[1][i], runs[0][i]) <= 1e-5);
}

TEST_CASE("a slice is written in place before a check that reads it, and put back if that fails") {
  const Variable log{td::reshape(td::cast(td::arange(8), td::f32), {2, 4})};
  const Tensor table = td::arange(100);
  const auto step = td::trace(
      [&](const Tensor& at, const Tensor& column) {
        log.assign_slice(1, at + 1, column);
        log.assign_slice(1, at, td::concat({column * 2, column * 3}, 1));
        return td::take(table, td::cast(td::sum(log), td::i64));
      },
      {.poison_dead_memory = true});
  const Tensor ones = td::ones({2, 1});
  for (int call = 0; call < 3; ++call) {
    CHECK(same(step(td::tensor({0, 2}), ones), {24}));
    check_error([&] { step(td::tensor({1, 0}), ones * 50); }, {"take:", "out of range"});
    CHECK(same(log, {2, 3, 2, 3, 4, 5, 2, 3}));
  }
  if (!td::default_device().is_cpu()) return;
  const void* memory = log.value().data();
  step(td::tensor({0, 2}), ones);
  CHECK(log.value().data() == memory);
}
