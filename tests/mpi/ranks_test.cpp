// Every rank runs these together, under mpiexec.
#include <sys/wait.h>
#include <unistd.h>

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

// All read every weight. The first rank's result depends on `first`, the others' on `rest`.
struct Branches : nn::Module<Branches> {
  void members(nn::Members& m) {
    m("first", first);
    m("rest", rest);
    m("unused", unused);
  }
  Tensor forward(const Tensor& x) const {
    const Tensors branches{x * first, x * rest, x * unused};
    return branches[world().rank() == 0 ? 0 : 1];
  }
  Variable first{td::ones({})}, rest{td::ones({})}, unused{td::ones({})};
};

// The first rank runs only one norm, and the others only the other.
struct Experts : nn::Module<Experts> {
  void members(nn::Members& m) {
    m("first", first);
    m("rest", rest);
  }
  Tensor forward(const Tensor& x) const { return world().rank() == 0 ? first(x) : rest(x * 3); }
  nn::BatchNorm1d first{1}, rest{1};
};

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
      CHECK(world().bytes_sent() - sent == 12 + (4 * (1 + 1 + 4 + 8 + 2 + 2 + 4 + 8)));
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

TEST_CASE("ranks take the steps that one would, wherever the padding falls") {
  const td::TensorDataset data(td::randn({7, 5}, td::f32, td::Generator(1)),
                               td::tensor({-100, -100, -100, 2, 0, -100, 1}));
  const auto losses = [&](const td::Communicator* ranks) {
    td::manual_seed(0);
    const nn::Linear model(5, 3);
    const nn::SGD sgd(model.parameters(), 0.1);
    return td::fit(model, sgd, td::cross_entropy, data,
                   {.batch = 6, .epochs = 3, .shuffle = false, .communicator = ranks})
        .step_losses;
  };
  CHECK(relative_error(losses(&world()), losses(nullptr)) < 1e-5);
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

TEST_CASE("a weight with a gradient on some ranks steps on all, and one with none stays") {
  const double ranks = world().size();
  const td::TensorDataset data(td::ones({12, 1}), td::ones({12, 1}));
  const auto loss = [](const Tensor& output, const Tensor&) { return td::mean(output); };
  for (const td::Mode mode : modes) {
    const td::FitOptions options{.mode = mode, .batch = 6, .communicator = &world()};
    const Branches plain;
    td::fit(plain, nn::SGD(plain.parameters(), 1), loss, data, options);
    CHECK(relative_error(values(td::stack({plain.first, plain.rest, plain.unused})),
                         {1 - (2 / ranks), 1 - (2 * (ranks - 1) / ranks), 1}) < 1e-6);
    const Branches decayed;
    const nn::AdamW adamw(decayed.parameters(), 0.1, {.weight_decay = 0.5});
    td::fit(decayed, adamw, loss, data, options);
    CHECK(relative_error(values(td::stack({decayed.first, decayed.rest, decayed.unused})),
                         {0.7075, 0.7075, 1}) < 1e-6);
    const std::vector<nn::NamedVariable> state = adamw.state();
    CHECK(same(std::ranges::find(state, "0/step", &nn::NamedVariable::name)->variable, {2, 2, 0}));
  }
}

TEST_CASE("statistics that only some ranks write are not mixed up with others") {
  const double ranks = world().size();
  const Experts model;
  td::fit(model, nn::SGD(model.parameters(), 0), td::mse_loss,
          td::TensorDataset(td::ones({6, 1}), td::ones({6, 1})),
          {.mode = td::Mode::eager, .batch = 6, .communicator = &world()});
  CHECK(relative_error(values(td::concat({model.first.running_mean, model.rest.running_mean})),
                       {0.1 / ranks, 0.3 * (ranks - 1) / ranks}) < 1e-6);
}

TEST_CASE("outside a trace, all_reduce takes a tensor that only other ranks have for zeros") {
  const double others = world().size() - 1;
  for (const td::Mode mode : {td::Mode::eager, td::Mode::async}) {
    const Branches model;
    const nn::SGD sgd(model.parameters(), 1, {.weight_decay = 0.5});
    td::trace(
        [&](const Tensor& x) {
          td::Tape tape;
          sgd.step(world().all_reduce(sgd.gradients(tape, model(x))));
        },
        mode)(td::ones({}));
    CHECK(same(td::stack({model.first, model.rest, model.unused}), {-0.5, 0.5 - others, 1}));
  }
  const td::TensorList sums = world().all_reduce(
      {world().rank() == 0 ? Tensor() : td::ones({2, 1, 3}, td::bf16), Tensor()});
  CHECK(sums[0].shape() == Shape{2, 1, 3});
  CHECK(sums[0].dtype() == td::bf16);
  CHECK(same(sums[0], Values(6, others)));
  CHECK_FALSE(sums[1].defined());
}

TEST_CASE("a weight outside the model starts as the first rank's") {
  const nn::Linear model(5, 3);
  const Variable temperature(td::full({}, 1 + world().rank()));
  const auto loss = [&](const Tensor& x, const Tensor& y) {
    return td::cross_entropy(x / temperature, y);
  };
  td::fit(model, nn::SGD({model.weight, temperature}, 0.1), loss, points(12),
          {.batch = 6, .communicator = &world()});
  CHECK(is_same_on_all_ranks(temperature));
}

TEST_CASE("a rank's forked child ends, and the ranks go on") {
  const int ranks = world().size();
  std::ignore = std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    std::exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  CHECK(same(world().all_reduce({td::ones({})})[0] - ranks, {0}));
}

TEST_CASE("ranks that were given different runs say so") {
  check_error([] { train(24 + world().rank(), {.communicator = &world()}); }, {"the ranks differ"});
  check_error([] { train(24, {.clip_norm = 1 + world().rank(), .communicator = &world()}); },
              {"the ranks differ"});
  const nn::Linear model(5, 3);
  const nn::SGD sgd(model.parameters(), 0.1, {.momentum = world().rank() == 0 ? 0.9 : 0.5});
  check_error(
      [&] {
        td::fit(model, sgd, td::cross_entropy, points(24), {.batch = 6, .communicator = &world()});
      },
      {"differ in their weights after step 2"});
}

// Last, as it leaves the ranks out of step.
TEST_CASE("calls that differ are an error on every rank, and no hang") {
  // Of two ranks the sizes differ, and of three only the places, which a trace cannot make up for.
  const auto in_own_place = td::trace([] {
    Tensors own(2);
    own[world().rank() % 2] = td::ones({1});
    return world().all_reduce(own);
  });
  check_error(
      [&] {
        if (world().size() == 2) world().all_reduce({td::ones({1 + world().rank()})});
        in_own_place();
      },
      {"calls differ"});
  check_error([] { world().all_reduce({td::ones({1})}); }, {"out of step"});
}
