// Finds the push that swings a damped pendulum to a given angle, by differentiating a simulation.
#include <tandem/tandem.h>

#include <cmath>
#include <iostream>

namespace td = tandem;

int main() {
  using State = std::pair<td::Tensor, td::Tensor>;  // The angle and its rate.
  constexpr double dt = 1e-3;
  constexpr double target = 1.0;
  const auto swing = [](const State& state) {
    const auto& [angle, rate] = state;
    const td::Tensor next_rate = rate - dt * (9.81 * td::sin(angle) + 0.2 * rate);
    return std::pair{State{angle + dt * next_rate, next_rate}, angle};
  };

  const td::Variable push(td::tensor(1.0));
  const auto improve = td::trace([&] {
    td::Tape tape;
    const auto [last, angles] = td::scan(swing, State{td::tensor(0.0), push}, 2000);
    const td::Tensor highest = td::max(angles);
    push.assign(push - 2 * tape.gradient(td::square(highest - target), push));
    return highest;
  });

  double highest = 0;
  for (int round = 0; round < 30; ++round) highest = improve().item<double>();
  std::cout << "a push of " << push.value().item<double>() << " rad/s reaches " << highest
            << " rad\n";
  return std::abs(highest - target) < 1e-3 ? 0 : 1;
}
