// td::fit on tensors in memory, with a callback of our own. The mode is the program's argument.
#include <tandem/tandem.h>

#include <iostream>

namespace td = tandem;

namespace {

// Is a point inside the unit circle?
td::TensorDataset circle(int64_t samples) {
  const td::Tensor points = td::randn({samples, 2});
  return {points, td::cast(td::sum(td::square(points), 1) < 1, td::i64)};
}

struct StopWhenGood : td::Callback {
  void on_epoch_end(td::FitProgress& progress) override {
    if (progress.epoch_scores.at("val_accuracy") > 0.98) progress.should_stop = true;
  }
};

}  // namespace

int main(int argc, char** argv) {
  const td::nn::Sequential model{td::nn::Linear(2, 32), td::nn::ReLU(), td::nn::Linear(32, 2)};
  const td::TensorDataset training = circle(5000);
  const td::TensorDataset validation = circle(1000);

  td::FitOptions options{
      .mode = td::parse_mode(argc > 1 ? argv[1] : "").value_or(td::Mode::graph),
      .batch = 64,
      .epochs = 20,
      .validation = &validation,
      .metrics = {{"accuracy", td::accuracy}},
  };
  options.callbacks = {std::make_shared<td::LearningRateScheduler>(
                           td::cosine_decay(0.02, td::total_steps(training, options))),
                       std::make_shared<td::ProgressBar>(std::cerr),
                       std::make_shared<StopWhenGood>()};
  const td::FitResult result =
      td::fit(model, td::nn::Adam(model.parameters()), td::cross_entropy, training, options);

  std::cout << "accuracy " << result.validation.at("accuracy") << '\n';
  return result.validation.at("accuracy") > 0.97 ? 0 : 1;
}
