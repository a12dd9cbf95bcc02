#include <cmath>

#include "tandem/tests/support/checks.h"

namespace {

namespace nn = td::nn;

Values state_of(const std::vector<nn::NamedVariable>& state) {
  Values all;
  for (const auto& entry : state)
    std::ranges::copy(values(entry.variable), std::back_inserter(all));
  return all;
}

}  // namespace

TEST_CASE("autocast rounds both operands, and leaves f32 weights their f32 gradients") {
  const Tensor x = td::randn({2, 3, 5, 5});
  const Variable filters(td::randn({4, 3, 3, 3}));
  const Variable matrix(td::randn({2, 3}));
  const auto run = [&](const Tensor& image, const Tensor& w, const Tensor& m) {
    const Tensor y = td::linear(td::conv2d(image, w), m);
    return Tensors{y, td::sum(td::square(td::cast(y, td::f32)))};
  };
  for (const td::DType dtype : {td::bf16, td::f16}) {
    td::Tape by_hand;
    const Tensors expected =
        run(td::cast(x, dtype), td::cast(filters, dtype), td::cast(matrix, dtype));
    const Tensors wanted = by_hand.gradient(expected[1], {filters, matrix});
    for (const td::Mode mode : modes) {
      const Tensors found = td::trace(
          [&](const Tensor& image) {
            const td::Autocast precision(dtype);
            td::Tape tape;
            const Tensors result = run(image, filters, matrix);
            const Tensors gradients = tape.gradient(result[1], {filters, matrix});
            return Tensors{result[0], gradients[0], gradients[1]};
          },
          mode)(x);
      CHECK(found[0].dtype() == dtype);
      CHECK(found[1].dtype() == td::f32);
      CHECK(relative_error(found[0], expected[0]) == 0);
      CHECK(relative_error(found[1], wanted[0]) == 0);
      CHECK(relative_error(found[2], wanted[1]) == 0);
    }
  }
}

TEST_CASE("autocast is in the trace key, and a rounded weight never goes stale") {
  for (const td::Mode mode : modes) {
    const Variable weight(td::full({1, 1}, 257));
    const auto product = td::trace([&](const Tensor& x) { return td::matmul(x, weight); }, mode);
    const auto under = [&](std::optional<td::DType> dtype) {
      const td::Autocast precision(dtype);
      const Tensor y = product(td::ones({1, 1}));
      CHECK(y.dtype() == dtype.value_or(td::f32));
      return y.item<float>();
    };
    for (int call = 0; call < 2; ++call) {
      CHECK(under(td::bf16) == 256);
      CHECK(under(td::f16) == 257);
      CHECK(under(std::nullopt) == 257);
    }
    weight.assign(td::full({1, 1}, 2049));
    CHECK(under(td::f16) == 2048);
  }
}

TEST_CASE("16-bit weights leave normalisation in f32, and the original alone") {
  const nn::Sequential model = td::zoo::cnn(3, 8);
  const nn::Sequential narrow = model.with_weights_dtype(td::bf16);
  for (const auto& [name, variable] : narrow.state()) {
    const bool is_norm =
        nn::is_within(name, "1") || nn::is_within(name, "5") || nn::is_within(name, "10");
    CHECK_MESSAGE(variable.dtype() == (is_norm ? td::f32 : td::bf16), name);
  }
  CHECK(model.parameters()[0].dtype() == td::f32);
  const Tensor x = td::randn({4, 1, 8, 8});
  const td::Autocast precision(td::bf16);
  CHECK(relative_error(narrow(x), model(x)) == 0);
}

TEST_CASE("a step that the scaler skips harms nothing, and the scale follows its rule") {
  for (const td::Mode mode : modes) {
    INFO(to_string(mode));
    const nn::Sequential model{nn::Linear(3, 4), nn::BatchNorm1d(4), nn::Linear(4, 2)};
    const nn::Adam optimizer(model.parameters());
    const nn::LossScaler scaler({.scale = 8, .growth_interval = 2});
    const auto forward = td::trace(model);  // Inlined, or under an eager tape a graph of its own.
    const auto step = td::trace(
        [&](const Tensor& x, const Tensor& weight) {
          const td::Autocast precision(td::f16);
          td::UndoLog undo;
          td::Tape tape;
          const Tensor loss = td::cross_entropy(forward(x), td::tensor({0, 1, 1})) * weight;
          const auto [gradients, are_finite] =
              scaler.unscale(optimizer.gradients(tape, scaler.scale(loss)));
          optimizer.step(gradients);
          scaler.update(are_finite, undo);
        },
        mode);
    Values scales;
    for (const float weight : {1.F, 1e9F, 1.F, 1.F, 1.F, 1.F, 1e9F}) {
      const Values weights = state_of(model.state());
      const Values moments = state_of(optimizer.state());
      step(td::randn({3, 3}), td::tensor(weight));
      CHECK((state_of(model.state()) == weights) == (weight != 1));
      CHECK((state_of(optimizer.state()) == moments) == (weight != 1));
      scales.push_back(scaler.current_scale());
    }
    CHECK(scales == Values{8, 4, 4, 4, 8, 8, 4});
    CHECK(scaler.skipped_steps() == 2);
  }
}

TEST_CASE("loss scaling keeps a gradient that f16 would lose") {
  const Variable weight(td::ones({1, 1}));
  const nn::SGD optimizer({weight}, 1);
  const auto gradient_at = [&](double scale) {
    const nn::LossScaler scaler({.scale = scale, .is_dynamic = false});
    const td::Autocast precision(td::f16);
    td::Tape tape;
    const Tensor loss = td::cast(td::matmul(td::ones({1, 1}), weight), td::f32) * 0x1p-30;
    return scaler.unscale(optimizer.gradients(tape, scaler.scale(loss)))
        .gradients[0]
        .item<double>();
  };
  CHECK(gradient_at(1) == 0);
  CHECK(gradient_at(0x1p20) == 0x1p-30);
}

TEST_CASE("a NaN check names the first op to give one, in every mode") {
  struct Root : nn::Module<Root> {
    static Tensor forward(const Tensor& x) { return td::sqrt(x - 2) * 3; }
  };
  const nn::Sequential model{nn::ReLU(), Root()};
  for (const td::Mode mode : modes) {
    const auto traced = td::trace(model, mode);
    CHECK(std::isnan(traced(td::ones({2})).to_vector<float>()[0]));
    const td::NanCheck check;
    CHECK(traced(td::full({1}, 6)).item<float>() == 6);
    check_error([&] { traced(td::ones({2})); }, {"sqrt in 1 is the first", "f32[2]"});
  }
}
