// What only the stand-in can tell: that it refuses what it should, and which calls were made.
#include "tandem/runtime/internal/backend.h"
#include "tandem/tests/cuda/stand_in/machine.h"
#include "tandem/tests/support/checks.h"

TEST_CASE("the stand-in refuses a host pointer, a stray write, and a wait during capture") {
  td::Accelerator& gpu = td::accelerator_of(td::cuda());
  std::vector<float> host(4);
  const Tensor there = td::ones({4});
  check_error([&] { values(td::from_buffer(host.data(), there.spec()) + 1); },
              {"host or null pointer"});
  check_error([&] { gpu.copy(host.data(), there.data(), 16); }, {"host or null pointer"});
  check_error([&] { gpu.fill(there.impl().data, 0, 1 << 20); }, {"outside every live block"});
  check_error([&] { gpu.capture([&] { gpu.synchronize(); }); }, {"may not allocate, free or wait"});
  check_error([&] { gpu.capture([&] { td::zeros({1 << 22}); }); }, {"captur"});
  CHECK(same(td::sum(there), {4}));
}

TEST_CASE("a steady training step is one replay, after one wait for its labels' check") {
  const td::nn::Sequential model = td::zoo::cnn(3, 8);
  const td::nn::Adam optimizer(model.parameters());
  const auto step = td::trace([&](const Tensor& x, const Tensor& labels) {
    td::Tape tape;
    Tensor loss = td::cross_entropy(model(x), labels);
    optimizer.minimize(tape, loss);
    return loss;
  });
  const Tensor images = td::randn({12, 1, 8, 8});
  const Tensor labels = td::randint(0, 3, {12});
  Tensors losses;
  const auto train = [&](int64_t steps) {
    for (int64_t i = 0; i < steps; ++i) {
      optimizer.set_learning_rate(1e-3 / static_cast<double>(losses.size() + 1));
      losses.push_back(step(td::slice(images, 0, i, i + 4), td::slice(labels, 0, i, i + 4)));
    }
  };
  train(8);
  const stand_in::Counts before = stand_in::counts();
  train(5);
  CHECK(stand_in::counts().captures == before.captures);
  CHECK(stand_in::counts().replays == before.replays + 5);
  CHECK(stand_in::counts().launches == before.launches + 5);
  CHECK(stand_in::counts().waits == before.waits + 5);
}

TEST_CASE("an eager op is one launch, with no wait, and the profiler takes the device's time") {
  const Tensor x = td::ones({3});
  values(x * 2);
  const stand_in::Counts before = stand_in::counts();
  const Tensor y = x * 2;
  CHECK(stand_in::counts().launches == before.launches + 1);
  CHECK(stand_in::counts().waits == before.waits);
  const td::Profiler profiler;
  x + y;
  CHECK(profiler.events().at(0).kernel_s == doctest::Approx(1e-6).scale(0));
  CHECK(profiler.events().at(0).launch_s > 0);
}

TEST_CASE("a second GPU has its own memory and stream, and the host's current one is kept") {
  const Tensor first = td::tensor({1.F, 2.F}, {1, 1, 1, 2});
  const Tensor second = first.to(td::cuda(1));
  const auto traced = td::trace([](const Tensor& x) {
    return td::linear(td::conv2d(x, td::sum(x, -1, true)), td::reshape(x, {1, 2})) + 1;
  });
  for (int call = 0; call < 3; ++call) {
    CHECK(same(traced(second), {16}));
    CHECK(traced(first).device() == td::cuda(0));
  }
  check_error([&] { first + second; }, {"cuda:1", "cuda:0"});
  int current = -1;
  cudaGetDevice(&current);
  CHECK(current == 0);
}
