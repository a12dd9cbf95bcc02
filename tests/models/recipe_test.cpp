#include "tandem/models/recipes/recipe.h"

#include <cmath>

#include "tandem/tests/support/checks.h"

namespace {

td::DatasetSplit line() {
  const Tensor x = td::reshape(td::cast(td::arange(40), td::f32) / 20 - 1, {40, 1});
  return {std::make_shared<td::TensorDataset>(x, 3 * x + 1), nullptr};
}

td::nn::Sequential two_layers() {
  td::manual_seed(1);
  return {td::nn::Linear(1, 4), td::nn::Linear(4, 1)};
}

struct RecordRates : td::Callback {
  void on_step_end(td::FitProgress& progress) override {
    rates.push_back(progress.optimizer.learning_rate().value().item<double>());
  }
  Values rates;
};

}  // namespace

TEST_CASE("a recipe gives the steps of the optimizer and schedule that it names") {
  const td::nn::Sequential by_hand = two_layers();
  const td::FitResult expected = td::fit(
      by_hand, td::nn::SGD(by_hand.parameters(), 0.1, {.momentum = 0.5, .weight_decay = 0.01}),
      td::mse_loss, *line().training,
      {.batch = 8,
       .epochs = 4,
       .seed = 3,
       .clip_norm = 2,
       .callbacks = {std::make_shared<td::LearningRateScheduler>(td::cosine_decay(0.1, 20, 2))}});
  const td::nn::Sequential model = two_layers();
  const td::TrainedModel trained = td::train(model, td::mse_loss, line(),
                                             {.epochs = 4,
                                              .batch = 8,
                                              .optimizer = "sgd",
                                              .learning_rate = 0.1,
                                              .momentum = 0.5,
                                              .weight_decay = 0.01,
                                              .clip_norm = 2,
                                              .schedule = "cosine",
                                              .warmup_steps = 2,
                                              .seed = 3});
  CHECK(trained.result.step_losses == expected.step_losses);
  CHECK(same(model(td::ones({1, 1})), by_hand(td::ones({1, 1})).to_vector<double>()));
}

TEST_CASE("a recipe holds data out, freezes, and takes metrics and callbacks") {
  const td::nn::Sequential model = two_layers();
  const Values frozen = model.parameters()[0].value().to_vector<double>();
  const auto recorded = std::make_shared<RecordRates>();
  const td::TrainedModel trained = td::train(model, td::mse_loss, line(),
                                             {.validation_split = 0.2,
                                              .freeze = "0",
                                              .metrics = {{"l1", td::l1_loss}},
                                              .callbacks = {recorded}});
  CHECK(same(model.parameters()[0], frozen));
  CHECK(trained.result.validation.contains("l1"));
  CHECK(trained.recipe.optimizer == "adam");
  // Three epochs of one batch, with a rate that falls evenly.
  CHECK(relative_error(recorded->rates, {1e-3, 2e-3 / 3, 1e-3 / 3}) < 1e-12);
}

TEST_CASE("a recipe resumes with the options that its checkpoint remembers") {
  const ScratchFolder folder;
  td::Recipe recipe{.model = "mlp",
                    .data = "synthetic",
                    .samples = 12,
                    .augment = "flip",
                    .steps = 6,
                    .batch = 4,
                    .optimizer = "adamw",
                    .seed = 5,
                    .dtype = td::f16,
                    .checkpoint = folder / "whole"};
  CHECK(td::train(recipe).scaler.has_value());
  recipe.steps = 2;
  recipe.checkpoint = folder / "broken";
  td::train(recipe);
  const td::TrainedModel rest = td::train({.model = "mlp",
                                           .data = "synthetic",
                                           .steps = 6,
                                           .checkpoint = folder / "broken",
                                           .resume = true,
                                           .log_dir = folder / "logs"});
  CHECK(rest.result.first_step == 2);
  CHECK((read_file(folder / "whole") == read_file(folder / "broken")));
  CHECK(read_file(folder / "logs/metric.log").find("train_loss") != std::string::npos);
  check_error(
      [&] {
        td::train(
            {.model = "mlp", .data = "synthetic", .seed = 6, .resume_from = folder / "whole"});
      },
      {"was trained with Recipe::seed 5"});
}

TEST_CASE("a recipe gives weights for other classes a new last layer, and says so") {
  const ScratchFolder folder;
  td::save_weights(td::zoo::mlp(10), folder / "ten");
  std::string notes;
  const td::TrainedModel trained =
      td::train({.model = "mlp",
                 .data = "synthetic",
                 .weights = folder / "ten",
                 .classes = 3,
                 .samples = 4,
                 .steps = 1,
                 .on_note = [&](const std::string& note) { notes += note; }});
  CHECK(notes.find("is new, for 3") != std::string::npos);
  CHECK(relative_error(trained.result.step_losses, {std::log(3.0)}) < 1e-6);
  CHECK(trained.recipe.head_learning_rate == 100 * trained.recipe.learning_rate.value_or(0));
}

TEST_CASE("recipes train a language model and a detector") {
  const ScratchFolder folder;
  folder.write("text", std::string(300, 'a'));
  const Values losses =
      td::train({.model = "gpt-tiny", .data = folder / "text", .steps = 3}).result.step_losses;
  CHECK(losses.back() < losses.front());

  const td::TrainedModel trained = td::train({.model = "yolov3-tiny",
                                              .data = "synthetic",
                                              .image_size = 64,
                                              .classes = 2,
                                              .samples = 2,
                                              .anchors = "published",
                                              .steps = 1});
  CHECK(trained.model.as<td::Detector>().anchors[0].width == td::published_anchors(2)[0].width);
  CHECK(trained.description.class_names.size() == 2);
  CHECK(trained.recipe.batch == 8);
}

TEST_CASE("a recipe's mistakes name the option") {
  const auto check = [](td::Recipe recipe, const std::string& message) {
    if (recipe.model.empty()) recipe.model = "mlp";
    recipe.data = "synthetic";
    CHECK_THROWS_WITH_AS(td::train(recipe), doctest::Contains(message.c_str()), td::RecipeError);
  };
  check({.model = "vgg"}, "there is no model 'vgg'");
  check({.optimizer = "lion"}, "Recipe::optimizer is lion, but must be one of sgd,adam,adamw");
  check({.clip_norm = 0}, "Recipe::clip_norm is 0");
  check({.batch = 0}, "Recipe::batch is 0");
  check({.image_size = -1}, "Recipe::image_size is -1");
  check({.learning_rate = std::numeric_limits<double>::quiet_NaN()}, "Recipe::learning_rate");
  check({.dtype = td::i64}, "Recipe::dtype is i64");
  check({.loss_scale = "big"}, "Recipe::loss_scale is big");
  check({.momentum = 0.9}, "Recipe::momentum is for");
  check({.anchors = "fitted"}, "Recipe::anchors is for yolov3");
  check({.resume = true}, "Recipe::resume needs Recipe::checkpoint");
  check_error([] { td::train(two_layers(), td::mse_loss, line(), {.classes = 3}); },
              {"Recipe::classes has no effect"});
}
