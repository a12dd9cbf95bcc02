// Seeded programs that mix views, fusion, products and writes, to stress aliasing.
#include <random>

#include "tandem/tests/support/checks.h"

namespace {

// Every value is 4x4, so any op applies to any of them.
Tensors random_program(unsigned seed, const std::vector<Variable>& variables, const Tensor& x) {
  std::mt19937 random(seed);
  Tensors pool{x};
  const auto pick = [&] {
    return pool[pool.size() - 1 - (random() % std::min<size_t>(pool.size(), 5))];
  };
  for (int step = 0; step < 30; ++step) {
    const Tensor a = pick();
    const Tensor b = pick();
    const Variable& variable = variables[random() % variables.size()];
    switch (random() % 12) {
      case 0: pool.push_back(a + b); break;
      case 1: pool.push_back(td::tanh(a * b)); break;
      case 2: pool.push_back(td::transpose(a)); break;
      case 3: pool.push_back(td::relu(td::matmul(td::tanh(a), b) + pick())); break;
      case 4: pool.push_back(a - td::mean(b, 0)); break;
      case 5: pool.push_back(td::broadcast_to(td::slice(a, 1, 2, 3), {4, 4})); break;
      case 6: pool.push_back(td::take(a, td::tensor({3, 1, 1, 0}))); break;
      case 7: variable.assign(td::sin(variable + a)); break;
      case 8: variable.assign_slice(0, 1, td::slice(a, 0, 2, 4)); break;
      case 9: variable.assign(a); break;
      default: pool.push_back(variable);
    }
  }
  return {pool.back(), pool[random() % pool.size()]};
}

}  // namespace

TEST_CASE("random programs give eager's results and state under any choice of passes") {
  for (unsigned seed = 0; seed < 600; ++seed) {
    INFO("seed ", seed);
    std::vector<Variable> eager_state;
    std::vector<Variable> graph_state;
    for (int i = 0; i < 3; ++i) {
      eager_state.emplace_back(td::randn({4, 4}));
      graph_state.push_back(eager_state.back().clone());
    }
    const auto is_on = [&](unsigned option) { return seed % 12 != option; };
    const auto traced = td::trace(
        [&](const Tensor& x) { return random_program(seed, graph_state, x); },
        {is_on(0), is_on(1), is_on(2), is_on(3), is_on(4), is_on(5), is_on(6), is_on(7), true});
    Tensors expected;
    Tensors actual;
    for (int call = 0; call < 4; ++call) {
      const Tensor x = td::randn({4, 4});
      for (const Tensor& result : random_program(seed, eager_state, x)) expected.push_back(result);
      for (const Tensor& result : traced(x)) actual.push_back(result);
    }
    expected.insert(expected.end(), eager_state.begin(), eager_state.end());
    actual.insert(actual.end(), graph_state.begin(), graph_state.end());
    REQUIRE(relative_error(td::stack(actual), td::stack(expected)) == 0);
  }
}
