// Your own function in every mode, with the gap between eager and graph explained.
#include <tandem/tandem.h>

#include <iostream>

namespace td = tandem;

int main() {
  const td::Variable w{td::randn({64, 64}) / 8};
  const auto recurrence = [&](td::Tensor x) {
    for (int i = 0; i < 20; ++i) x = td::tanh(td::matmul(x, w)) * 0.5 + x;
    return x;
  };
  const td::Study result = td::study("recurrence", recurrence, td::randn({1, 64}));
  std::cout << result.text();  // Or result.json(), which `bench report` and `bench diff` read.
}
