// Two whole training runs, each from one td::Recipe. The arguments are a zoo model and its data.
#include <tandem/models/recipes/recipe.h>
#include <tandem/tandem.h>

#include <iostream>

namespace td = tandem;

int main(int argc, char** argv) {
  // As `bench fit MODEL --data DATA --epochs 2 --optimizer adamw --augment flip`.
  const td::TrainedModel classifier = td::train({
      .model = argc > 2 ? argv[1] : "mlp",
      .data = argc > 2 ? argv[2] : "synthetic",
      .augment = "flip",
      .epochs = 2,
      .optimizer = "adamw",
      .callbacks = {std::make_shared<td::ProgressBar>(std::cerr)},
  });
  std::cout << classifier.description.model << " took " << classifier.result.steps << " steps\n";

  // A regression, with a model, a loss and data of our own.
  const td::Tensor x = td::rand({2000, 1}) * 6 - 3;
  const td::nn::Sequential model{td::nn::Linear(1, 64), td::nn::ReLU(), td::nn::Linear(64, 1)};
  const td::TrainedModel regressor = td::train(
      model, td::mse_loss, {std::make_shared<td::TensorDataset>(x, td::sin(x)), nullptr},
      {.validation_split = 0.1, .epochs = 20, .learning_rate = 0.02, .schedule = "cosine"});
  const double error = regressor.result.validation.at("loss");
  std::cout << "held-out mean squared error " << error << '\n';
  return error < 0.01 ? 0 : 1;
}
