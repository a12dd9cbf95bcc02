#include <cmath>

#include "tandem/tests/support/checks.h"

namespace {

struct Tied : td::nn::Module<Tied> {
  Tied() { second.weight = first.weight; }
  void members(td::nn::Members& m) {
    m("first", first);
    m("second", second);
    m("norm", norm);
  }
  Tensor forward(const Tensor& x) const { return norm(second(first(x))); }

  td::nn::Linear first{2, 2, {.bias = false}};
  td::nn::Linear second{2, 2};
  td::nn::BatchNorm norm{2};
};

std::string names_of(const std::vector<td::nn::NamedVariable>& state) {
  std::string names;
  for (const auto& entry : state) names += entry.name + " ";
  return names;
}

// Five steps on the loss w^2 / 2, whose gradient is w, from w = 1.
template <class Make>
Values trajectory(const Make& make_optimizer, td::Mode mode) {
  const Variable w{td::ones({}, td::f64)};
  const auto optimizer = make_optimizer(w);
  const auto step = td::trace(
      [&] {
        td::Tape tape;
        optimizer.minimize(tape, td::square(w) / 2);
        return w.value();
      },
      mode);
  Values seen(5);
  for (double& value : seen) value = step().template item<double>();
  return seen;
}

}  // namespace

TEST_CASE("a module names its state, and lists each trainable parameter once") {
  const Tied model;
  CHECK(names_of(model.state()) ==
        "first.weight second.weight second.bias norm.weight norm.bias norm.running_mean "
        "norm.running_var ");
  CHECK(model.parameters().size() == 4);
  model.norm.bias.set_trainable(false);
  CHECK(model.trainable_parameters().size() == 3);
}

TEST_CASE("a copy shares state and mode, and a clone shares only the data") {
  const Tied model;
  const td::nn::AnyModule copy = model;
  const Tied clone = model.clone();
  CHECK(clone.first.weight.value().data() == model.first.weight.value().data());
  copy.eval();
  copy.parameters()[0].assign(td::zeros({2, 2}));
  CHECK_FALSE(model.norm.is_training());
  CHECK(same(model.second.weight, {0, 0, 0, 0}));
  CHECK(clone.norm.is_training());
  CHECK(td::any(clone.first.weight != 0).item<bool>());
  CHECK(clone.first.weight.id() == clone.second.weight.id());
}

TEST_CASE("layers made in a shapes-only scope take no memory, and must be loaded to run") {
  const size_t before = td::memory_stats().in_use_bytes;
  const td::nn::ShapesOnly scope;
  const td::nn::Linear layer(4096, 4096);
  CHECK(td::memory_stats().in_use_bytes - before < 10'000);
  for (const td::Mode mode : modes)
    check_error([&] { td::trace(layer, mode)(td::ones({1, 4096})); },
                {"ShapesOnly", "load the weights"});
}

TEST_CASE("SGD and Adam follow their published rules") {
  Values sgd;
  Values adam;
  for (double w = 1, velocity = 0; sgd.size() < 5; sgd.push_back(w)) {
    velocity = (0.9 * velocity) + w + (0.1 * w);
    w -= 0.05 * velocity;
  }
  for (double w = 1, mean = 0, square = 0; adam.size() < 5; adam.push_back(w)) {
    const double t = static_cast<double>(adam.size()) + 1;
    mean = (0.9 * mean) + (0.1 * 1.1 * w);
    square = (0.999 * square) + (0.001 * 1.21 * w * w);
    w -= 0.05 * mean / (1 - std::pow(0.9, t)) /
         (std::sqrt(square / (1 - std::pow(0.999, t))) + 1e-8);
  }
  for (const td::Mode mode : modes) {
    CHECK(relative_error(trajectory(
                             [](const Variable& w) {
                               return td::nn::SGD({w}, 0.05,
                                                  {.momentum = 0.9, .weight_decay = 0.1});
                             },
                             mode),
                         sgd) <= 1e-13);
    CHECK(relative_error(
              trajectory(
                  [](const Variable& w) { return td::nn::Adam({w}, 0.05, {.weight_decay = 0.1}); },
                  mode),
              adam) <= 1e-13);
  }
}

TEST_CASE("an optimizer passes over frozen parameters, and explains misuse") {
  const Variable w{td::ones({})};
  const Variable frozen{td::ones({}), false};
  const td::nn::SGD sgd({w, frozen}, 1, {.weight_decay = 1});
  td::Tape tape;
  check_error([&] { sgd.minimize(tape, td::ones({})); }, {"read none"});
  sgd.minimize(tape, w * frozen);
  CHECK(same(td::stack({w, frozen}), {-1, 1}));
  check_error([&] { sgd.step({w}); }, {"1 gradient(s) for 2"});
  check_error([&] { sgd.set_learning_rate(-1); }, {"learning rate is -1"});
}
