// A small network's graph, as traced and after each pass.
#include <tandem/tandem.h>

#include <iostream>

namespace td = tandem;

int main() {
  const td::nn::Sequential model{td::nn::Conv2d(3, 8, 3), td::nn::BatchNorm2d(8), td::nn::ReLU()};
  model.eval();

  const auto print = [](const std::string& pass, const td::Graph& graph) {
    std::cout << "== " << pass << '\n' << td::to_string(graph);  // Or td::to_dot.
  };
  const auto traced = td::trace(model, {.on_pass = print});
  traced(td::randn({1, 3, 16, 16}));
  return traced.stats().plan.kernels == 2 ? 0 : 1;  // A copy to channels-last, and the convolution.
}
