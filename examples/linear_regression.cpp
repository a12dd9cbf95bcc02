// One training step, run op by op and then as a graph.
#include <tandem/tandem.h>

#include <iostream>

namespace td = tandem;

int main() {
  const td::Tensor x = td::tensor({1.F, 2.F, 3.F, 4.F}, {2, 2});
  const td::Tensor y = td::ones({2, 1});
  const td::Variable w{td::zeros({2, 1})};

  const auto step = [&](const td::Tensor& x, const td::Tensor& y) {
    td::Tape tape;
    td::Tensor loss = td::mean(td::square(td::matmul(x, w) - y));
    w.assign(w - 0.05F * tape.gradient(loss, w));
    return loss;
  };
  std::cout << "eager loss: " << step(x, y).item<float>() << '\n';

  const auto traced = td::trace(step);
  for (int i = 0; i < 2000; ++i) traced(x, y);
  const auto loss = traced(x, y).item<float>();
  std::cout << "graph loss: " << loss << "\nweights: " << w.value() << '\n';
  return loss < 1e-6 ? 0 : 1;
}
