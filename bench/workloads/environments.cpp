#include "tandem/bench/workloads/environments.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

namespace tandem::bench {
namespace {

// A 4x4 board with a player, a goal, a pit and a wall on random cells. Some boards cannot be won.
class Gridworld final : public Environment {
 public:
  Recipe recipe() const override {
    return {.features = 64,
            .actions = 4,
            .episodes = 5000,
            .moves_in_training = 51,
            .moves_in_test = 16,
            .test_episodes = 1000,
            .replay_size = 1000,
            .discount = 0.9,
            .exploration = 0.3};
  }

  void reset(Random& random) override {
    do {
      std::array<int, 16> cells;
      std::iota(cells.begin(), cells.end(), 0);
      for (size_t i = 0; i < pieces_.size(); ++i) {
        std::swap(cells[i], cells[i + below(random, cells.size() - i)]);
        pieces_[i] = cells[i];
      }
    } while ((pieces_[player] == 0 || pieces_[goal] == 0) &&
             (is_shut_in(pieces_[player]) || is_shut_in(pieces_[goal])));
  }

  void observe(Random& random, std::span<float> features) const override {
    for (float& feature : features) feature = static_cast<float>(uniform(random) / 100);
    for (size_t i = 0; i < pieces_.size(); ++i) features[(16 * i) + pieces_[i]] += 1;
  }

  Outcome move(int action) override {
    const int cell = neighbour(pieces_[player], action);
    if (cell != pieces_[wall]) pieces_[player] = cell;
    if (pieces_[player] == pieces_[goal]) return {10, true, true};
    return pieces_[player] == pieces_[pit] ? Outcome{-10, true, false} : Outcome{-1, false, false};
  }

  bool is_won(const Outcome& last, int /*moves*/) const override { return last.reward > 0; }

 private:
  static constexpr size_t player = 0, goal = 1, pit = 2, wall = 3;

  // Up, down, left, right. Off the board is the cell itself.
  static int neighbour(int cell, int action) {
    const int step = action % 2 == 0 ? -1 : 1;
    const int row = std::clamp((cell / 4) + (action < 2 ? step : 0), 0, 3);
    return (4 * row) + std::clamp((cell % 4) + (action < 2 ? 0 : step), 0, 3);
  }

  bool is_shut_in(int cell) const {
    return std::ranges::all_of(std::array{0, 1, 2, 3}, [&](int action) {
      const int next = neighbour(cell, action);
      return next == cell || next == pieces_[pit] || next == pieces_[wall];
    });
  }

  std::array<int, 4> pieces_{};
};

// Gym's CartPole-v1. An episode is won by lasting 475 of its 500 moves.
class CartPole final : public Environment {
 public:
  Recipe recipe() const override {
    return {.features = 4,
            .actions = 2,
            .episodes = 1000,
            .moves_in_training = 500,
            .moves_in_test = 500,
            .test_episodes = 100,
            .replay_size = 50'000,
            .discount = 0.99,
            .exploration = 0.1,
            .moves_between_target_updates = 100,
            .wins_to_stop = 20};
  }

  void reset(Random& random) override {
    for (double& value : state_) value = (uniform(random) - 0.5) / 10;
  }

  void observe(Random& /*random*/, std::span<float> features) const override {
    std::ranges::transform(state_, features.begin(),
                           [](double value) { return static_cast<float>(value); });
  }

  Outcome move(int action) override {
    constexpr double gravity = 9.8, pole_mass = 0.1, total_mass = 1.1, half_length = 0.5, dt = 0.02;
    const auto [x, speed, angle, spin] = state_;
    const double push =
        ((action == 1 ? 10 : -10) + (pole_mass * half_length * spin * spin * std::sin(angle))) /
        total_mass;
    const double cosine = std::cos(angle);
    const double spin_rate =
        ((gravity * std::sin(angle)) - (push * cosine)) /
        (half_length * ((4.0 / 3) - (pole_mass * cosine * cosine / total_mass)));
    const double acceleration = push - (pole_mass * half_length * spin_rate * cosine / total_mass);
    state_ = {x + (dt * speed), speed + (dt * acceleration), angle + (dt * spin),
              spin + (dt * spin_rate)};
    const bool has_fallen =
        std::abs(state_[0]) > 2.4 || std::abs(state_[2]) > 12 * std::numbers::pi / 180;
    return {1, has_fallen, has_fallen};
  }

  bool is_won(const Outcome& /*last*/, int moves) const override { return moves >= 475; }

 private:
  std::array<double, 4> state_{};
};

}  // namespace

std::unique_ptr<Environment> make_environment(const std::string& name) {
  if (name == "cartpole") return std::make_unique<CartPole>();
  return std::make_unique<Gridworld>();
}

}  // namespace tandem::bench
