// Every rank runs these together, under mpiexec.
#include "tandem/tests/support/checks.h"

namespace {

namespace nn = td::nn;

const td::Communicator& world() { return td::mpi_world(); }

td::TensorDataset points(int64_t samples) {
  const Tensor inputs = td::randn({samples, 5}, td::f32, td::Generator(samples));
  return {inputs, td::argmax(td::slice(inputs, 1, 0, 3), 1)};
}

Tensor flat_state(const nn::Sequential& model) {
  Tensors pieces;
  for (const auto& [name, variable] : model.state()) pieces.push_back(td::flatten(variable));
  return td::concat(pieces);
}

bool is_same_on_all_ranks(const Tensor& x) { return same(world().broadcast(x), values(x)); }

struct Trained {
  td::FitResult result;
  Tensor state;
};

// Each rank starts with weights of its own, which `fit` must replace.
Trained train(int64_t samples, td::FitOptions options, bool has_norm = false) {
  td::manual_seed(options.communicator != nullptr ? world().rank() : 0);
  nn::Sequential model{nn::Linear(5, 16), nn::ReLU(), nn::Linear(16, 3)};
  if (has_norm)
    model.layers.insert(model.layers.begin() + 1, {nn::BatchNorm1d(16), nn::Dropout(0.2)});
  const td::TensorDataset held_out = points(7);
  options.validation = &held_out;
  options.metrics = {{"accuracy", td::accuracy}};
  const nn::SGD sgd(model.parameters(), 0.1, {.momentum = 0.9});
  td::FitResult result = td::fit(model, sgd, td::cross_entropy, points(samples), options);
  return {std::move(result), flat_state(model)};
}

struct OnLastRank final : td::Callback {
  explicit OnLastRank(std::function<void(td::FitProgress&)> action) : action(std::move(action)) {}
  void on_step_end(td::FitProgress& progress) override {
    if (progress.step == 2 && world().rank() == world().size() - 1) action(progress);
  }
  std::function<void(td::FitProgress&)> action;
};

}  // namespace

TEST_CASE("all_reduce sums every dtype and layout, in every mode") {
  const double sum = world().size() * (world().size() + 1) / 2.0;
  for (const td::Mode mode : modes) {
    const auto reduce = td::trace(
        [](const Tensor& x) {
          Tensors own{Tensor()};
          for (const td::DType dtype : std::span(td::all_dtypes).subspan(1))
            own.push_back(td::transpose(td::cast(x, dtype)));
          world().all_reduce(
              {td::ones({3})});  // Unused and constant, but the other ranks wait for it.
          return world().all_reduce(own);
        },
        mode);
    for (int call = 1; call <= 3; ++call) {
      const int64_t sent = world().bytes_sent();
      const td::TensorList sums =
          reduce(td::tensor({1, 2, 0, call}, {2, 2}) * (world().rank() + 1));
      CHECK_FALSE(sums[0].defined());
      for (size_t i = 1; i < sums.size(); ++i) {
        CHECK(sums[i].dtype() == td::all_dtypes[i]);
        CHECK(same(sums[i], {sum, 0, 2 * sum, call * sum}));
      }
      CHECK(world().bytes_sent() - sent == 12 + (4 * (1 + 4 + 8 + 2 + 2 + 4 + 8)));
    }
  }
}

TEST_CASE("ranks take the steps that one would, however the data divides") {
  for (const auto [samples, batch, accumulate] : {std::array<int64_t, 3>{24, 6, 1},
                                                  {5, 2, 1},
                                                  {23, 7, 1},
                                                  {14, 12, 1},
                                                  {3, 1, 1},
                                                  {23, 5, 2}}) {
    td::FitOptions options{.batch = batch, .epochs = 2, .accumulate = accumulate, .clip_norm = 1};
    const Trained alone = train(samples, options);
    options.communicator = &world();
    for (const td::Mode mode : modes) {
      options.mode = mode;
      const Trained together = train(samples, options);
      CHECK(relative_error(together.result.step_losses, alone.result.step_losses) < 1e-5);
      CHECK(relative_error(together.state, alone.state) < 1e-5);
      CHECK(is_same_on_all_ranks(together.state));
      CHECK(together.result.examples == 2 * samples);
      CHECK(together.result.validation.at("loss") ==
            doctest::Approx(alone.result.validation.at("loss")).epsilon(1e-5));
    }
  }
}

TEST_CASE("batch norm's statistics stay equal, also where a last batch leaves a rank out") {
  for (const td::Mode mode : modes) {
    const Trained run = train(14,
                              {.mode = mode,
                               .batch = 12,
                               .epochs = 3,
                               .scaler = nn::LossScaler(),
                               .communicator = &world()},
                              true);
    CHECK(is_same_on_all_ranks(run.state));
  }
  const Tensor draw = td::rand({4});
  CHECK(is_same_on_all_ranks(draw) == (world().rank() == 0));
}

TEST_CASE("16-bit gradients halve the bytes, and round only a little") {
  td::FitOptions options{.batch = 6, .steps = 4, .communicator = &world()};
  const Trained wide = train(24, options);
  constexpr int64_t parameters = (6 * 16) + (17 * 3);
  constexpr int64_t scores = 4 + 8;  // The loss in f32, and the accuracy in f64.
  CHECK(wide.result.bytes_sent == 4 * ((4 * parameters) + scores));
  for (const auto& [dtype, unit] : {std::pair(td::f16, 0x1p-11), std::pair(td::bf16, 0x1p-8)}) {
    options.reduce_dtype = dtype;
    const Trained narrow = train(24, options);
    CHECK(narrow.result.bytes_sent == 4 * ((2 * parameters) + scores));
    CHECK(relative_error(narrow.state, wide.state) > 0);
    CHECK(relative_error(narrow.state, wide.state) < 4 * unit);
    CHECK(is_same_on_all_ranks(narrow.state));
  }
}

TEST_CASE("what stops one rank stops all at that step, and only the first saves") {
  const ScratchFolder folder;
  std::atomic<bool> interrupt = false;
  td::FitOptions options{.batch = 6, .steps = 9, .interrupt = &interrupt, .communicator = &world()};
  options.callbacks = {
      std::make_shared<OnLastRank>([](td::FitProgress& progress) { progress.should_stop = true; })};
  CHECK(train(24, options).result.steps == 2);
  options.callbacks = {std::make_shared<OnLastRank>([&](td::FitProgress&) { interrupt = true; }),
                       std::make_shared<td::SaveCheckpoints>(folder / "saved")};
  CHECK(train(24, options).result.was_interrupted);
  CHECK(std::filesystem::exists(folder / "saved") == (world().rank() == 0));

  const Trained resumed =
      train(24, {.batch = 6, .steps = 9, .resume = folder / "saved", .communicator = &world()});
  CHECK(resumed.result.first_step == 2);
  CHECK(relative_error(resumed.state, train(24, {.batch = 6, .steps = 9}).state) < 1e-5);
}

TEST_CASE("ranks that were given different runs say so") {
  check_error([] { train(24 + world().rank(), {.communicator = &world()}); }, {"the ranks differ"});
  check_error([] { train(24, {.clip_norm = 1 + world().rank(), .communicator = &world()}); },
              {"the ranks differ"});
}

// Last, as it leaves the ranks out of step.
TEST_CASE("calls that differ are an error on every rank, and no hang") {
  check_error([] { world().all_reduce({td::ones({1 + world().rank()})}); }, {"calls differ"});
  check_error([] { world().all_reduce({td::ones({1})}); }, {"out of step"});
}
