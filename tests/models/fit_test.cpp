#include <sys/resource.h>

#include <cmath>
#include <csignal>
#include <set>
#include <sstream>

#include "tandem/tests/support/checks.h"

namespace {

namespace nn = td::nn;

td::DatasetPtr noisy_points(int64_t samples) {
  const Tensor points = td::randn({samples, 5}, td::f32, td::Generator(samples));
  return td::transformed(
      std::make_shared<td::TensorDataset>(points, td::argmax(td::slice(points, 1, 0, 3), 1)),
      [](const td::Sample& sample, const td::Generator& random) -> td::Sample {
        return {sample.input + 0.1 * td::randn({5}, td::f32, random), sample.target};
      });
}

// Everything that has state: batch norm, dropout, augmentation, Adam, a scaler and a callback.
struct Training {
  explicit Training(uint64_t seed = 1)
      : model(make_model(seed)), optimizer(model.parameters(), 0.02) {
    options.seed = seed;
    options.validation = held_out.get();
  }

  static nn::Sequential make_model(uint64_t seed) {
    td::manual_seed(seed);
    return {nn::Linear(5, 16, {.bias = false}), nn::BatchNorm1d(16), nn::ReLU(), nn::Dropout(0.1),
            nn::Linear(16, 3)};
  }

  td::FitResult run() const { return td::fit(model, optimizer, td::cross_entropy, *data, options); }

  nn::Sequential model;
  nn::Adam optimizer;
  td::DatasetPtr data = noisy_points(41), held_out = noisy_points(20);
  td::FitOptions options{.batch = 8,
                         .epochs = 3,
                         .scaler = nn::LossScaler({.growth_interval = 3}),
                         .metrics = {{"accuracy", td::accuracy}},
                         .callbacks = {std::make_shared<td::ReduceLROnPlateau>(
                             td::PlateauOptions{.patience = 2, .min_delta = 9})}};
};

struct AtStep final : td::Callback {
  AtStep(int64_t step, std::function<void()> action) : step(step), action(std::move(action)) {}
  void on_step_end(td::FitProgress& progress) override {
    if (progress.step == step) action();
  }
  int64_t step;
  std::function<void()> action;
};

}  // namespace

TEST_CASE("fit takes the steps of a hand-written loop, in every mode") {
  const Training by_hand;
  Values expected;
  td::Loader loader(*by_hand.data, {.batch = 8, .seed = 1, .epochs = 2, .workers = 0});
  while (const auto batch = loader.next()) {
    td::Tape tape;
    const Tensor loss = td::cross_entropy(by_hand.model(batch->input), batch->target);
    by_hand.optimizer.minimize(tape, loss);
    expected.push_back(loss.item<double>());
  }
  for (const td::Mode mode : modes) {
    Training training;
    training.options.mode = mode;
    training.options.epochs = 2;
    const td::FitResult result = training.run();
    CHECK(relative_error(result.step_losses, expected) <= (mode == td::Mode::graph ? 1e-5 : 0));
    CHECK(result.epochs.at(1).at("loss") < result.epochs.at(0).at("loss"));
    CHECK(result.validation.at("loss") ==
          td::evaluate(training.model, td::cross_entropy, *training.held_out, training.options)
              .at("loss"));
    CHECK(training.model.is_training());
  }
}

TEST_CASE("a run that is stopped, interrupted or killed at any step resumes to the same bytes") {
  const ScratchFolder folder;
  const auto saving = [&](uint64_t seed, const char* name) {
    Training training(seed);
    // First in the list, where it must still see what the other callbacks do in that step.
    training.options.callbacks.insert(training.options.callbacks.begin(),
                                      std::make_shared<td::SaveCheckpoints>(
                                          folder / name, td::CheckpointOptions{.every_steps = 2}));
    return training;
  };
  const td::FitResult unbroken = saving(1, "unbroken").run();
  REQUIRE(unbroken.steps == 18);
  for (int64_t step = 3; step <= 18; ++step) {
    for (const std::string how : {"stopped", "interrupted", "killed"}) {
      INFO(how, " at step ", step);
      Training first = saving(1, "broken");
      std::atomic<bool> interrupt = false;
      first.options.interrupt = &interrupt;
      if (how == "stopped") first.options.steps = step;
      first.options.callbacks.push_back(std::make_shared<AtStep>(step, [&] {
        if (how == "killed") throw std::logic_error("killed");
        interrupt = how == "interrupted";
      }));
      if (how == "killed") {
        CHECK_THROWS_AS(first.run(), std::logic_error);
      } else {
        CHECK(first.run().steps == step);
      }
      Training second = saving(2, "broken");
      second.options.resume = folder / "broken";
      CHECK(second.run().validation == unbroken.validation);
      CHECK((read_file(folder / "broken") == read_file(folder / "unbroken")));
    }
  }
}

TEST_CASE("a full disk, or weights that are not finite, leave the last checkpoint whole") {
  const ScratchFolder folder;
  Training training;
  training.options.callbacks.push_back(std::make_shared<td::SaveCheckpoints>(folder / "saved"));
  training.run();
  const std::string before = read_file(folder / "saved");

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{1000, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  std::string error;
  try {
    training.run();
  } catch (const td::Error& caught) {
    error = caught.what();
  }
  setrlimit(RLIMIT_FSIZE, &usual);
  CHECK(error.find("saved: cannot be written") != std::string::npos);

  training.options.callbacks.push_back(std::make_shared<AtStep>(
      6, [&] { training.model.parameters()[1].assign(td::full({16}, inf)); }));
  check_error([&] { training.run(); }, {"step 6", "1.weight has NaN or infinity"});
  CHECK((read_file(folder / "saved") == before));
  CHECK(std::distance(std::filesystem::directory_iterator(folder / ""), {}) == 1);
}

TEST_CASE("a checkpoint serves as weights, and refuses a run that it does not fit") {
  const ScratchFolder folder;
  Training training;
  training.options.callbacks.push_back(std::make_shared<td::SaveCheckpoints>(
      folder / "saved", td::CheckpointOptions{{"net", {{"width", "16"}}, {"a \"b\"", "c", "d"}}}));
  training.run();
  CHECK(td::read_description(folder / "saved").value_or(td::ModelDescription()).class_names.at(0) ==
        "a \"b\"");

  td::TensorFile file = td::load_safetensors(folder / "saved");
  file.tensors["4.bias"] = td::full({3}, 7, td::f16);
  td::save_safetensors(folder / "rewritten", file);
  td::load_weights(training.model, folder / "rewritten");
  CHECK(same(training.model.parameters().back(), {7, 7, 7}));

  training.options.resume = folder / "saved";
  training.options.batch = 9;
  check_error([&] { training.run(); }, {"saved:", "batches of 8", "batches of 9"});
  CHECK(same(training.model.parameters().back(), {7, 7, 7}));
  training.options.scaler.reset();
  check_error([&] { training.run(); }, {"does not fit this run", "training/scaler/"});
  file.metadata["tandem.format_version"] = "3";
  td::save_safetensors(folder / "newer", file);
  check_error([&] { td::load_weights(training.model, folder / "newer"); }, {"newer:", "version 3"});
}

TEST_CASE("a loss that is not finite stops the run, and names the step") {
  for (const td::Mode mode : modes) {
    Training training;
    training.options.mode = mode;
    training.options.callbacks.push_back(std::make_shared<AtStep>(
        4, [&] { training.model.parameters().back().assign(td::full({3}, not_a_number)); }));
    check_error([&] { training.run(); }, {"NaN at step 5"});
  }
}

TEST_CASE("accumulated batches take the step of one large batch, in the memory of a small one") {
  const td::DatasetPtr data = noisy_points(1001);
  const auto train = [&](int64_t batch, int64_t accumulate) {
    td::manual_seed(1);
    const nn::Sequential model{nn::Linear(5, 2000), nn::ReLU(), nn::Linear(2000, 3)};
    td::trim_memory_cache();
    td::reset_peak_memory();
    const size_t before = td::memory_stats().in_use_bytes;
    const Values losses =
        td::fit(model, nn::SGD(model.parameters(), 0.01), td::cross_entropy, *data,
                {.batch = batch, .epochs = 2, .accumulate = accumulate, .clip_norm = 1})
            .step_losses;
    return std::pair(losses, td::memory_stats().peak_bytes - before);
  };
  const auto [whole, whole_bytes] = train(400, 1);
  const auto [parts, parts_bytes] = train(50, 8);
  CHECK(relative_error(parts, whole) <= 1e-5);
  CHECK(parts_bytes < whole_bytes / 2);
}

TEST_CASE("early stopping ends a run, and schedules set each step's rate") {
  Training training;
  std::ostringstream shown;
  training.options.epochs = 50;
  training.options.callbacks = {
      std::make_shared<td::EarlyStopping>(td::PlateauOptions{.patience = 2, .min_delta = 9}),
      std::make_shared<td::LearningRateScheduler>(td::linear_decay(0.1, 20)),
      std::make_shared<td::ProgressBar>(shown)};
  CHECK(training.run().epochs.size() == 3);
  CHECK(relative_error(values(training.optimizer.learning_rate()), {0.015}) <= 1e-12);
  CHECK(shown.str().find("epoch 3/50, step 18/300, mean accuracy") != std::string::npos);
  CHECK(shown.str().find(" left") != std::string::npos);
  const td::RateFunction cosine = td::cosine_decay(2, 14, 4);
  CHECK(relative_error({cosine(0), cosine(4), cosine(9), cosine(14)}, {0.5, 2, 1, 0}) <= 1e-15);
  CHECK(td::step_decay(8, 10, 0.5)(29) == 2);
}

TEST_CASE("a loader gives each sample once an epoch, whatever its workers, and never one alone") {
  const auto batches = [](int64_t samples, const td::LoaderOptions& options) {
    const td::TensorDataset data(td::arange(samples), td::arange(samples));
    std::vector<Values> all;
    td::Loader loader(data, options);
    while (const auto batch = loader.next()) all.push_back(values(batch->input));
    return all;
  };
  CHECK(batches(5, {.batch = 3, .shuffle = false}) == std::vector<Values>{{0, 1, 2}, {3, 4}});
  CHECK(batches(5, {.batch = 4, .shuffle = false}) == std::vector<Values>{{0, 1, 2}, {3, 4}});
  CHECK(batches(5, {.batch = 2, .shuffle = false}) == std::vector<Values>{{0, 1}, {2, 3, 4}});
  CHECK(batches(1, {.batch = 2}) == std::vector<Values>{{0}});
  const auto shuffled = batches(30, {.batch = 30, .seed = 5, .epochs = 9, .workers = 3});
  CHECK(shuffled == batches(30, {.batch = 30, .seed = 5, .epochs = 9, .workers = 0}));
  CHECK(shuffled[0] != shuffled[1]);
  CHECK(shuffled[0] != batches(30, {.batch = 30, .seed = 6})[0]);
  CHECK(std::ranges::is_permutation(shuffled[8], values(td::arange(30))));
}

TEST_CASE("flips and shifts move a picture, and a split shares no sample") {
  const td::Sample picture{td::reshape(td::arange(1, 4), {1, 1, 3}), td::tensor(0)};
  std::set<Values> flipped;
  std::set<Values> shifted;
  const td::Generator random(3);
  for (int i = 0; i < 40; ++i) {
    flipped.insert(values(td::random_flip()(picture, random).input));
    shifted.insert(values(td::random_shift(0.3)(picture, random).input));
  }
  CHECK(flipped == std::set<Values>{{1, 2, 3}, {3, 2, 1}});
  CHECK(shifted == std::set<Values>{{0, 1, 2}, {1, 2, 3}, {2, 3, 0}});

  const auto [rest, held] =
      td::random_split(std::make_shared<td::TensorDataset>(td::arange(10), td::arange(10)), 0.3);
  CHECK(held->size() == 3);
  const Tensor both = td::concat(
      {rest->batch(td::permutation(7, 0), 0).input, held->batch(td::permutation(3, 0), 0).input});
  CHECK(std::ranges::is_permutation(values(both), values(td::arange(10))));
}

TEST_CASE("fit and evaluate give each layer back the mode that it had") {
  Training training;
  training.model.layers[1].eval();
  training.run();
  CHECK_FALSE(training.model.layers[1].is_training());
  CHECK(training.model.layers[3].is_training());
  training.model.eval();
  td::evaluate(training.model, td::cross_entropy, *training.data);
  CHECK_FALSE(training.model.layers[3].as<nn::Dropout>().is_training());
  CHECK_FALSE(nn::AnyModule(training.model).is_training());
}

TEST_CASE("a bad held-out sample does not cost the epoch before it") {
  const ScratchFolder folder;
  Training training;
  const td::TensorDataset bad(td::ones({2, 5}), td::tensor({0, 3}));
  training.options.validation = &bad;
  training.options.callbacks = {std::make_shared<td::SaveCheckpoints>(folder / "saved")};
  check_error([&] { training.run(); }, {"label 3"});
  CHECK(same(td::load_safetensors(folder / "saved").tensors.at("training/step"), {6}));
}

TEST_CASE("padding counts for nothing, however the batches fall") {
  const Tensor points = td::randn({8, 5}, td::f32, td::Generator(1));
  const Tensor labels = td::tensor({0, 1, 2, -100, -100, -100, 1, -100});
  const td::TensorDataset data(points, labels);
  for (const td::Mode mode : modes) {
    Values whole_step;
    for (const int64_t batch : {8, 4, 2}) {
      td::manual_seed(1);
      const nn::Linear model(5, 3);
      const double loss = td::cross_entropy(model(points), labels).item<double>();
      td::FitOptions options{.mode = mode, .batch = batch, .epochs = 1, .shuffle = false};
      CHECK(td::evaluate(model, td::cross_entropy, data, options).at("loss") ==
            doctest::Approx(loss));
      options.accumulate = 8 / batch;
      const nn::SGD sgd(model.parameters(), 1);
      CHECK(td::fit(model, sgd, td::cross_entropy, data, options).step_losses[0] ==
            doctest::Approx(loss));
      if (whole_step.empty()) whole_step = values(model.weight);
      CHECK(relative_error(values(model.weight), whole_step) < 1e-6);
      options.accumulate = 1;
      CHECK(std::isfinite(
          td::fit(model, sgd, td::cross_entropy, data, options).epochs[0].at("loss")));
    }
  }
}

TEST_CASE("a checkpoint takes a mask with -inf, but no such weight") {
  const ScratchFolder folder;
  const Variable mask(td::tensor({0.F, -inf}), false);
  td::save_checkpoint({{"mask", mask}}, {}, folder / "saved", {});
  CHECK(std::filesystem::exists(folder / "saved"));
  mask.set_trainable(true);
  check_error([&] { td::save_checkpoint({{"mask", mask}}, {}, folder / "saved", {}); },
              {"infinity"});
}

TEST_CASE("a regression's integer target of -100 is no padding") {
  const Tensor points = td::randn({4, 5}, td::f32, td::Generator(1));
  const Tensor targets = td::reshape(td::tensor({-100, -100, 3, -100}), {4, 1});
  const td::TensorDataset data(points, targets);
  const auto squared = [](const Tensor& y, const Tensor& t) { return td::mean(td::square(y - t)); };
  const nn::Linear model(5, 1);
  const auto loss = doctest::Approx(squared(model(points), targets).item<double>());
  CHECK(td::evaluate(model, squared, data, {.batch = 2}).at("loss") == loss);
  const nn::SGD sgd(model.parameters(), 0.01);
  CHECK(td::fit(model, sgd, squared, data, {.batch = 2, .accumulate = 2}).step_losses[0] == loss);
}
