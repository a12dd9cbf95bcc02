#include <cmath>

#include "tandem/tests/support/checks.h"

namespace nn = td::nn;

TEST_CASE("AdamW and Nesterov momentum follow their rules in plain doubles") {
  for (const td::Mode mode : modes) {
    const Variable a(td::tensor(2.0));
    const Variable b(td::tensor(2.0));
    const nn::AdamW adamw({a}, 0.1, {.weight_decay = 0.2});
    const nn::SGD sgd({b}, 0.1, {.momentum = 0.9, .weight_decay = 0.2, .nesterov = true});
    const auto step = td::trace(
        [&] {
          adamw.step({td::sin(a)});
          sgd.step({td::sin(b)});
        },
        mode);
    double x = 2, mean = 0, square = 0, y = 2, velocity = 0;
    for (int t = 1; t <= 10; ++t) {
      step();
      mean = (0.9 * mean) + (0.1 * std::sin(x));
      square = (0.999 * square) + (0.001 * std::pow(std::sin(x), 2));
      x = (x * 0.98) - (0.1 * mean / (1 - std::pow(0.9, t)) /
                        (std::sqrt(square / (1 - std::pow(0.999, t))) + 1e-8));
      const double gradient = std::sin(y) + (0.2 * y);
      velocity = (0.9 * velocity) + gradient;
      y -= 0.1 * (gradient + (0.9 * velocity));
    }
    CHECK(relative_error(td::stack({a, b}).to_vector<double>(), {x, y}) <= 1e-12);
  }
}

TEST_CASE("in a graph, unscaling, clipping, the update and its undoing are one pass for a weight") {
  const Variable weight(td::randn({5, 7}));
  const std::vector<std::shared_ptr<nn::Optimizer>> optimizers{
      std::make_shared<nn::SGD>(std::vector{weight}, 0.1, nn::SGDOptions{0.9, 0.1, true}),
      std::make_shared<nn::Adam>(std::vector{weight}, 0.1, nn::AdamOptions{.weight_decay = 0.1}),
      std::make_shared<nn::AdamW>(std::vector{weight})};
  const nn::LossScaler scaler;
  for (const auto& optimizer : optimizers) {
    td::Graph graph;
    td::trace(
        [&](const Tensor& gradient) {
          td::UndoLog undo;
          const auto [gradients, are_finite] = scaler.unscale({gradient});
          optimizer->step(nn::clip_grad_value(gradients, 1));
          scaler.update(are_finite, undo);
        },
        keeping(graph))(td::randn({5, 7}));
    CHECK(std::ranges::count_if(graph.nodes, [&](const td::Node& node) {
            return graph.values[node.outputs[0]].shape() == weight.shape();
          }) == 1);
  }
}

TEST_CASE("clipping scales all gradients alike, and only when they are too large") {
  const Tensors gradients{td::tensor({3.F}), Tensor(), td::tensor({-4.F})};
  CHECK(nn::grad_norm(gradients).item<float>() == 5);
  CHECK(relative_error(values(nn::clip_grad_norm(gradients, 1)[2]), {-0.8}) <= 1e-6);
  CHECK(same(nn::clip_grad_norm(gradients, 6)[0], {3}));
  CHECK(same(nn::clip_grad_value(gradients, 3.5)[2], {-3.5}));
}

TEST_CASE("the losses have their textbook values, and refuse to broadcast") {
  const Tensor x = td::tensor({0.5, -3.0});
  const Tensor y = td::tensor({1.0, 0.0});
  const auto is = [](const Tensor& loss, double expected) {
    return relative_error(values(loss), {expected}) <= 1e-14;
  };
  CHECK(is(td::mse_loss(x, y), 4.625));
  CHECK(is(td::l1_loss(x, y, td::Reduction::sum), 3.5));
  CHECK(is(td::huber_loss(x, y, 2), (0.125 + 4) / 2));
  CHECK(is(td::binary_cross_entropy_with_logits(x, y),
           (std::log1p(std::exp(-0.5)) + std::log1p(std::exp(-3))) / 2));
  CHECK(is(td::soft_cross_entropy(x, y), std::log1p(std::exp(-3.5))));
  CHECK(same(td::soft_cross_entropy(td::tensor({0.0, -HUGE_VAL}), y), {0}));
  check_error([&] { td::mse_loss(td::expand_dims(x, 1), y); }, {"f64[2,1]", "one shape"});
}

TEST_CASE("a frozen part keeps its weights and its statistics, even in a trace made before") {
  const nn::Sequential model{nn::Sequential{nn::Linear(3, 4), nn::BatchNorm1d(4)},
                             nn::Linear(4, 2)};
  const nn::SGD optimizer(model.parameters(), 0.1);
  const auto step = td::trace([&](const Tensor& x) {
    td::Tape tape;
    optimizer.minimize(tape, td::cross_entropy(model(x), td::tensor({0, 1, 1})));
  });
  step(td::randn({3, 3}));
  model.freeze("0");
  model.train();
  const nn::Sequential before = model.clone();
  step(td::randn({3, 3}));
  for (size_t i = 0; i < model.state().size(); ++i) {
    const auto [name, variable] = model.state()[i];
    CHECK_MESSAGE(same(variable, values(before.state()[i].variable)) == name.starts_with("0."),
                  name);
  }
  model.unfreeze();
  CHECK(model.trainable_parameters().size() == 6);
  check_error([&] { model.freeze("body"); }, {"no part 'body'"});
}

TEST_CASE("gpt-tiny has GPT-2's size, and one trace decodes what the whole sequence gives") {
  int64_t count = 0;
  for (const Variable& parameter : td::zoo::Gpt().parameters()) count += parameter.spec().numel();
  CHECK(count == ((256 + 128 + 2) * 128) + (4 * ((12 * 128 * 128) + (13 * 128))));

  const td::zoo::Gpt model(
      {.vocab_size = 11, .max_positions = 6, .width = 8, .layers = 2, .heads = 2});
  for (const Variable& parameter : model.parameters())
    parameter.assign(td::randn(parameter.shape()));
  const Tensor tokens = td::randint(0, 11, {2, 6});
  const Tensor whole = model(tokens);
  for (const td::Mode mode : modes) {
    const td::zoo::Gpt::Cache cache = model.make_cache(2);
    const auto decode = td::trace(
        [&](const Tensor& token, const Tensor& at) { return model(token, cache, at); }, mode);
    model(td::slice(tokens, 1, 0, 2), cache, td::tensor(0));
    for (int i = 2; i < 6; ++i) {
      CHECK(relative_error(decode(td::slice(tokens, 1, i, i + 1), td::tensor(i)),
                           td::slice(whole, 1, i, i + 1)) <= 1e-5);
    }
    CHECK(decode.stats().traces == (is_traced(mode) ? 1 : 0));
    check_error([&] { values(decode(td::slice(tokens, 1, 0, 1), td::tensor(6))); }, {"offset 6"});
    if (mode == td::Mode::async) check_error(td::sync, {"offset 6"});
  }
}

TEST_CASE("a group has its own rate and decay, and its state is named after the model's") {
  const Variable a(td::tensor(1.0));
  const Variable b(td::tensor(1.0));
  const auto groups =
      nn::ParameterGroups{a, b}.add({b}, {.learning_rate_factor = 4, .weight_decay_factor = 0});
  nn::SGD(groups, 0.125, {.weight_decay = 1}).step({td::tensor(1.0), td::tensor(1.0)});
  CHECK(same(td::stack({a, b}), {0.75, 0.5}));
  const nn::AdamW adamw(groups, 0.125, {.eps = 0, .weight_decay = 1});
  adamw.step({td::tensor(1.0), td::tensor(1.0)});
  CHECK(relative_error(values(td::stack({a, b})), {(0.75 * 0.875) - 0.125, 0}) <= 1e-12);
  CHECK(adamw.state({{"bias", b}}).back().name == "bias/exp_avg_sq");
}

TEST_CASE("each of Adam's parameters counts its own steps") {
  for (const td::Mode mode : modes) {
    const Variable a(td::zeros({}));
    const Variable b(td::zeros({2}, td::f64));
    const nn::AdamW adam({a, b}, 1, {.weight_decay = 0});
    const auto step = td::trace(
        [&] {
          td::Tape tape;
          adam.minimize(tape, a + td::sum(b));
        },
        mode);
    b.set_trainable(false);
    for (int i = 0; i < 100; ++i) step();
    b.set_trainable(true);
    step();
    step();
    CHECK(relative_error(values(a), {-102}) < 1e-4);
    CHECK(relative_error(values(b), {-2, -2}) < 1e-7);
  }
}

TEST_CASE("a gradient that is undefined, or whose condition is false, changes nothing of its own") {
  using Make = std::function<std::shared_ptr<nn::Optimizer>(const std::vector<Variable>&)>;
  for (const Make& make : std::vector<Make>{
           [](const auto& all) {
             return std::make_shared<nn::SGD>(all, 0.1, nn::SGDOptions{0.9, 0.5});
           },
           [](const auto& all) {
             return std::make_shared<nn::Adam>(all, 0.1, nn::AdamOptions{.weight_decay = 0.5});
           },
           [](const auto& all) { return std::make_shared<nn::AdamW>(all, 0.1); }}) {
    for (const td::Mode mode : modes) {
      const Variable alone(td::ones({2})), undefined(td::ones({2})), guarded(td::ones({2}));
      const auto reference = make({alone});
      const auto optimizer = make({undefined, guarded});
      const auto step = td::trace(
          [&](const Tensor& gradient, const Tensor& exists, int is_defined) {
            optimizer->step_if({Tensor(), exists},
                               {is_defined != 0 ? gradient : Tensor(), gradient});
          },
          mode);
      for (const int exists : {0, 1, 0, 0, 1, 1}) {
        const Tensor gradient = td::randn({2});
        if (exists != 0) reference->step({gradient});
        step(gradient, td::tensor(exists) > 0, exists);
        CHECK(same(undefined, values(alone)));
        CHECK(same(guarded, values(alone)));
      }
    }
  }
}

TEST_CASE("counts of steps are stored by name, and one shared count goes to every parameter") {
  const ScratchFolder folder;
  const std::string path = folder / "state";
  const Variable a(td::ones({})), b(td::ones({}));
  const std::vector<nn::NamedVariable> names{{"/a/w", a}, {"b", b}};
  const nn::Adam first({a, b}), turned({b, a});
  const auto counts_of = [&](const nn::Adam& adam) {
    td::save_weights(adam.state(names), path);
    const td::TensorFile file = td::load_safetensors(path);
    return values(td::concat({file.tensors.at("/a/w/step"), file.tensors.at("b/step")}));
  };
  first.step({td::ones({}), Tensor()});
  CHECK(counts_of(first) == Values{1, 0});
  td::load_weights(turned.state(names), path);
  turned.step({Tensor(), td::ones({})});
  CHECK(counts_of(turned) == Values{2, 0});

  td::TensorFile file = td::load_safetensors(path);
  std::erase_if(file.tensors, [](const auto& entry) { return entry.first.ends_with("/step"); });
  file.tensors["step"] = td::full({}, 7, td::i64);
  td::save_safetensors(path, file);
  td::load_weights(first.state(names), path);
  CHECK(counts_of(first) == Values{7, 7});
}

// The values are PyTorch's, where such a weight's gradient is None.
TEST_CASE("a weight that the loss does not depend on stays, whatever happens to the gradients") {
  for (const td::Mode mode : modes) {
    const Variable a(td::ones({1})), b(td::ones({1}));
    const nn::AdamW adamw({a, b}, 0.1, {.weight_decay = 0.5});
    const nn::LossScaler scaler;
    const auto step = td::trace(
        [&](const Tensor& x, int uses_b) {
          td::UndoLog undo;
          td::TensorList sums;
          for (int part = 0; part < 2; ++part) {
            td::Tape tape;
            const Tensor logged = b * x;
            const Tensor loss = td::sum(uses_b != 0 && part == 1 ? logged : a * x);
            nn::accumulate(sums, adamw.gradients(tape, scaler.scale(loss)));
          }
          const auto [gradients, are_finite] = scaler.unscale(sums);
          adamw.step(nn::clip_grad_value(nn::clip_grad_norm(gradients, 1), 0.9));
          scaler.update(are_finite, undo);
        },
        mode);
    step(td::ones({1}), 0);
    CHECK(relative_error(values(td::concat({a, b})), {0.85, 1}) < 1e-6);
    step(td::full({1}, inf), 1);
    step(td::ones({1}), 1);
    step(td::ones({1}), 0);
    CHECK(relative_error(values(td::concat({a, b})), {0.5739508, 0.85}) < 1e-6);
  }
}
