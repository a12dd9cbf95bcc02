// A module and an optimizer. The whole step is one trace, whatever the learning rate.
#include <tandem/tandem.h>

#include <iostream>

namespace td = tandem;

struct Mlp : td::nn::Module<Mlp> {
  td::nn::Linear hidden{2, 32};
  td::nn::Linear output{32, 2};

  void members(td::nn::Members& m) {
    m("hidden", hidden);
    m("output", output);
  }
  td::Tensor forward(const td::Tensor& x) const { return output(td::relu(hidden(x))); }
};

int main() {
  const Mlp model;
  const td::nn::Adam optimizer(model.parameters());
  const auto step = td::trace([&](const td::Tensor& points, const td::Tensor& labels) {
    td::Tape tape;
    td::Tensor loss = td::cross_entropy(model(points), labels);
    optimizer.minimize(tape, loss);
    return loss;
  });

  // Is a point inside the unit circle?
  const auto labels_of = [](const td::Tensor& points) {
    return td::cast(td::sum(td::square(points), 1) < 1, td::i64);
  };
  constexpr int steps = 1000;
  for (int i = 0; i < steps; ++i) {
    optimizer.set_learning_rate(0.02 * (steps - i) / steps);
    const td::Tensor points = td::randn({128, 2});
    step(points, labels_of(points));
  }

  const td::Tensor points = td::randn({1000, 2});
  const auto accuracy = td::mean(td::argmax(model(points), 1) == labels_of(points)).item<float>();
  std::cout << "accuracy " << accuracy << " after " << step.stats().traces << " trace\n";
  return accuracy > 0.97 ? 0 : 1;
}
