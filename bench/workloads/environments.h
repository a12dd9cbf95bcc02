// The two worlds that `bench dqn` learns in.
#pragma once

#include <memory>
#include <random>
#include <span>
#include <string>

namespace tandem::bench {

using Random = std::mt19937_64;

class Environment {
 public:
  struct Recipe {
    int features, actions;
    int episodes, moves_in_training, moves_in_test, test_episodes;
    size_t replay_size;
    double discount, exploration;
    int moves_between_target_updates = 500;
    /// If not 0, training ends once greedy play wins this many in a row.
    int wins_to_stop = 0;
  };

  struct Outcome {
    float reward;
    bool ends;      ///< The episode stops here.
    bool is_final;  ///< Nothing is bootstrapped from the next state.
  };

  virtual ~Environment() = default;

  virtual Recipe recipe() const = 0;
  virtual void reset(Random& random) = 0;
  virtual void observe(Random& random, std::span<float> features) const = 0;
  virtual Outcome move(int action) = 0;
  /// Whether a test episode is won, given its last outcome and its length.
  virtual bool is_won(const Outcome& last, int moves) const = 0;
};

/// "gridworld" or "cartpole".
std::unique_ptr<Environment> make_environment(const std::string& name);

/// Uniform on [0, 1), and on 0 to count - 1. Unlike the standard distributions, these are the same
/// with every C++ library.
inline double uniform(Random& random) { return static_cast<double>(random() >> 11U) * 0x1p-53; }
inline size_t below(Random& random, size_t count) { return random() % count; }

}  // namespace tandem::bench
