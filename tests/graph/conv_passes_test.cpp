// Chains of convolutions, and batch norms that are written out. Each must give eager's bits.
#include <random>

#include "tandem/tests/support/checks.h"

namespace {

struct Layer {
  Tensor weight, bias;
  td::ConvOptions options;

  Layer(const Shape& shape, const td::ConvOptions& options = {})
      : weight(td::randn(shape) * 0.3), bias(td::randn({shape[0]})), options(options) {}
  Tensor operator()(const Tensor& x) const { return td::conv2d(x, weight, bias, options); }
};

std::string kernels_if_same(const std::function<Tensors(const Tensor&)>& function,
                            const Tensor& x) {
  td::Graph graph;
  td::TraceOptions options = keeping(graph);
  options.poison_dead_memory = true;
  const Tensors found = td::trace(function, options)(x);
  const Tensors wanted = function(x);
  for (size_t i = 0; i < wanted.size(); ++i) CHECK(relative_error(found[i], wanted[i]) == 0);
  return kernels_in(graph);
}

TEST_CASE("a chain of convolutions gives eager's bits for any window and thread count") {
  std::mt19937 random(3);
  const auto one_of = [&](std::initializer_list<int64_t> values) {
    return values.begin()[random() % values.size()];
  };
  for (int trial = 0; trial < 16; ++trial) {
    td::set_num_threads(static_cast<int>(one_of({1, 2, 3})));
    const int64_t wide = one_of({36, 48});
    const Layer expand({wide, 20, 1, 1});
    const Layer filter({wide, 1, one_of({1, 3, 5}), one_of({3, 4})},
                       {.stride = {one_of({1, 2, 4}), one_of({1, 2})},
                        .padding = {one_of({0, 1, 11}), 1, one_of({0, 2, 10}), 1},
                        .dilation = {one_of({1, 2}), 1},
                        .groups = wide});
    const Layer project({12, wide, 1, 1});
    const Tensor x = td::randn({3, 20, 67, one_of({56, 125})});
    const Tensor gate = td::sin(expand(x));
    const auto block = [&](const Tensor& x) -> Tensors {
      return {project(td::relu6(filter(td::silu(expand(x)) + gate)))};
    };
    INFO(trial);
    CHECK(kernels_if_same(block, x).find("conv_chain") != std::string::npos);
  }
}

TEST_CASE("a chain follows its weights, and leaves out what another op reads") {
  td::set_num_threads(1);
  const Layer stem({32, 3, 1, 1});
  td::Variable filters{td::randn({32, 1, 3, 3})};
  const Layer project({8, 32, 1, 1});
  const auto filter = [&](const Tensor& x) {
    return td::conv2d(x, filters, {}, {.padding = 1, .groups = 32});
  };
  const auto all = [&](const Tensor& x) -> Tensors { return {project(filter(stem(x)))}; };
  const Tensor x = td::randn({1, 3, 64, 64});
  CHECK(kernels_if_same(all, x) == "copy conv_chain");
  const auto traced = td::trace(all);
  traced(x);
  filters.assign(filters * 3);
  CHECK(relative_error(traced(x)[0], all(x)[0]) == 0);

  const auto shared = [&](const Tensor& x) -> Tensors {
    const Tensor y = stem(x);
    return {y, project(filter(y))};
  };
  CHECK(kernels_if_same(shared, x) == "copy conv2d conv_chain");
  CHECK(kernels_if_same(all, td::randn({1, 3, 16, 16})).ends_with("conv2d conv2d conv2d"));
}

TEST_CASE("a batch norm that is written out becomes a prologue") {
  const Layer layer({24, 40, 1, 1});
  const Tensor centre = td::randn({40, 1, 1});
  const Tensor scale = td::randn({40, 1, 1});
  const Tensor shift = td::randn({1, 40, 1, 1});
  const Tensor x = td::max_pool2d(td::randn({2, 40, 30, 30}), 1);
  const auto after = [&](const std::function<Tensor(const Tensor&)>& norm) {
    return kernels_if_same([&](const Tensor& x) -> Tensors { return {layer(td::relu(norm(x)))}; },
                           x);
  };
  CHECK(after([&](const Tensor& x) { return ((x - centre) * scale) + shift; }) == "conv2d");
  CHECK(after([&](const Tensor& x) { return shift + (scale * x); }) == "conv2d");
  CHECK(after([&](const Tensor& x) { return ((centre - x) * scale) + shift; }) ==
        "subtract conv2d");
}

TEST_CASE("a prologue is run however few the channels are") {
  for (const int64_t channels : {1, 2, 8}) {
    const Layer layer({channels, channels, 1, 1});
    const Tensor scale = td::randn({channels, 1, 1});
    const auto block = [&](const Tensor& x) -> Tensors {
      return {layer(td::relu(td::multiply_add(x, scale, scale)))};
    };
    CHECK(kernels_if_same(block, td::max_pool2d(td::randn({2, channels, 9, 9}), 1)) == "conv2d");
  }
}

}  // namespace
