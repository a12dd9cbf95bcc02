// The rewrites that save memory or traffic. Each has a case where it fires, and one where it must
// not.
#include <cmath>
#include <random>

#include "tandem/ops/internal/fusion.h"
#include "tandem/tests/support/checks.h"

namespace {

using Function = std::function<Tensors(const Tensor&)>;

Tensor image(int64_t channels, int64_t side = 6) {
  return td::transpose(td::randn({2, side, side, channels}), {0, 3, 1, 2});
}

// The compiled graph, after checking its results against eager's.
td::Graph checked(const Function& function, const Tensor& x, double tolerance = 0,
                  int64_t recompute_above_bytes = INT64_MAX) {
  td::Graph graph;
  td::TraceOptions options = keeping(graph);
  options.poison_dead_memory = true;
  options.recompute_above_bytes = recompute_above_bytes;
  const Tensors found = td::trace(function, options)(x);
  const Tensors wanted = function(x);
  for (size_t i = 0; i < wanted.size(); ++i)
    CHECK(relative_error(found[i], wanted[i]) <= tolerance);
  return graph;
}

int64_t count(const td::Graph& graph, const std::string& op) {
  return std::ranges::count_if(graph.nodes,
                               [&](const td::Node& node) { return node.op->name == op; });
}

int64_t count_prologues(const td::Graph& graph) {
  return std::ranges::count_if(graph.nodes, [](const td::Node& node) {
    const auto* fusion = node.attrs.find<td::detail::Fusion>();
    return fusion != nullptr && fusion->prologue;
  });
}

// The function's result, and the gradients of its squares.
Function with_gradients(const std::function<Tensor(const Tensor&)>& function,
                        const std::vector<Variable>& weights) {
  return [=](const Tensor& x) {
    td::Tape tape{td::persistent};
    tape.watch(x);
    const Tensor y = function(x);
    const Tensor loss = td::sum(td::square(y));
    Tensors results{y, tape.gradient(loss, x)};
    for (const Variable& weight : weights) results.push_back(tape.gradient(loss, weight));
    return results;
  };
}

std::vector<Variable> random_weights(size_t count, const Shape& shape) {
  std::vector<Variable> weights;
  while (weights.size() < count) weights.emplace_back(td::randn(shape) * 0.1);
  return weights;
}

// Uneven, and the same in every call.
Tensor filters(int64_t outputs, const Tensor& x, int64_t side = 1) {
  const Shape shape{outputs, x.size(1), side, side};
  const int64_t depth = x.size(1) * side * side;
  return td::reshape(td::sin(td::square(td::arange(outputs * depth))), shape) / std::sqrt(depth);
}

Tensor normalised(const Tensor& x) {
  return td::relu(
      td::batch_norm_training(x, td::full({x.size(1)}, 1.5), td::full({x.size(1)}, 0.25)).output);
}

}  // namespace

TEST_CASE("a 1x1 convolution and its gradients move past an unpadded average pool") {
  const Variable w{td::randn({3, 4, 1, 1})};
  const Variable bias{td::randn({3})};
  const auto sides_convolved = [&](const td::PoolOptions& options, bool trains) {
    const auto pooled = [&](const Tensor& x) {
      return td::avg_pool2d(td::conv2d(x, w, bias), 2, options);
    };
    const Function infer = [&](const Tensor& x) { return Tensors{pooled(x)}; };
    // The sums are taken in another order.
    const td::Graph graph =
        checked(trains ? with_gradients(pooled, {w, bias}) : infer, image(4, 6), 1e-6);
    Values sides;
    for (const td::Node& node : graph.nodes) {
      if (std::string(node.op->name).starts_with("conv2d"))
        sides.push_back(static_cast<double>(graph.values[node.inputs[0]].shape()[2]));
    }
    return sides;
  };
  CHECK(sides_convolved({}, false) == Values{3});
  CHECK(sides_convolved({}, true) == Values{6, 3, 3});
  CHECK(sides_convolved({.padding = 1}, false) == Values{6});
  CHECK(sides_convolved({.padding = 1}, true) == Values{6, 6, 6});
  // The last row and column lie outside every window.
  CHECK(sides_convolved({.stride = 3}, true) == Values{6, 6, 6});
}

TEST_CASE("batch norm and ReLU become the prologue of 1x1 convolutions that alone read them") {
  for (const int64_t channels : {5, 300}) {
    const Variable narrow{td::randn({7, channels, 1, 1})};
    const Variable wide{td::randn({7, channels, 3, 3})};
    const auto prologues = [&](const std::function<Tensor(const Tensor&)>& rest) {
      return count_prologues(
          checked(with_gradients([&](const Tensor& x) { return rest(normalised(x)); }, {narrow}),
                  image(channels, 13)));
    };
    CHECK(prologues([&](const Tensor& y) { return td::conv2d(y, narrow); }) == 2);
    CHECK(prologues([&](const Tensor& y) { return td::conv2d(y, narrow, {}, {.padding = 1}); }) ==
          0);
    CHECK(prologues([&](const Tensor& y) {
            return td::conv2d(y, narrow) * td::sum(td::conv2d(y, wide));
          }) == 0);
  }
}

TEST_CASE("they become the prologue of Winograd's method too, on a large image") {
  td::set_num_threads(2);
  const auto layer = [](const td::ConvOptions& options) {
    return
        [=](const Tensor& x) { return td::conv2d(normalised(x), filters(16, x, 3), {}, options); };
  };
  const Variable w{td::randn({16, 64, 3, 3})};
  const auto prologues = [&](const td::ConvOptions& options, const Tensor& x) {
    const auto function = [&](const Tensor& own) {
      return td::conv2d(normalised(own), w, {}, options);
    };
    return count_prologues(checked(with_gradients(function, {w}), x));
  };
  // The spike's neighbours fall back to the plain sum.
  const Tensor large = image(64, 47);
  const Tensor spiked = td::where(large == td::max(large), 1e4, large);
  CHECK(prologues({.padding = 1}, spiked) == 2);
  CHECK(prologues({.padding = {0, 3, 4, 2}}, large) == 2);
  CHECK(prologues({.padding = 1}, image(64, 13)) == 0);
  CHECK(prologues({.stride = 2, .padding = 1}, large) == 0);  // Its weight's gradient is plain.

  const auto infer = [&](const Tensor& x) {
    return Tensors{layer({.stride = 2, .padding = 1})(x)};
  };
  CHECK(count_prologues(checked(infer, large)) == 1);
  const auto grown = [&](Tensor x) {
    for (int i = 0; i < 3; ++i) x = td::concat({x, layer({.padding = 1})(x)}, 1);
    return Tensors{x};
  };
  const td::Graph sliced = checked(grown, large);
  CHECK(count_prologues(sliced) == 3);
  CHECK(count(sliced, "assign_slice") == 2);
}

TEST_CASE("concats that grow fill one tensor, unless a reader needs one of them dense") {
  const auto grown = [](const std::function<Tensor(const Tensor&)>& layer) {
    return [=](Tensor x) {
      for (int i = 0; i < 4; ++i) x = td::concat({x, layer(x)}, 1);
      return td::tanh(x);
    };
  };
  const auto sliced =
      grown([&](const Tensor& x) { return td::conv2d(normalised(x), filters(33, x)); });
  const auto fused = grown([&](const Tensor& x) {
    return td::conv2d(normalised(x), filters(33, x, 3), {}, {.padding = 1});
  });
  const auto dense = grown([&](const Tensor& x) { return td::conv2d(x, filters(33, x)); });
  // The gradients' sums may join an epilogue.
  CHECK(count(checked(with_gradients(sliced, {}), image(3), 1e-6), "concat") == 1);
  CHECK(count(checked(with_gradients(fused, {}), image(3), 1e-6, 0), "concat") == 1);
  CHECK(count(checked(with_gradients(dense, {}), image(3), 1e-6), "concat") == 4);
}

TEST_CASE("cheap activations are computed again, only above the limit") {
  const std::vector<Variable> weights = random_weights(6, {8, 8, 3, 3});
  const auto step = [&](const Tensor& x) {
    td::Tape tape;
    Tensor y = x;
    for (const Variable& w : weights) y = normalised(td::conv2d(y, w, {}, {.padding = 1}));
    return Tensors{tape.gradient(td::sum(td::square(y)), weights[0])};
  };
  const Tensor x = image(8, 40);
  const auto arena = [&](int64_t limit) {
    checked(step, x, 0, limit);
    const auto traced = td::trace(step, {.recompute_above_bytes = limit});
    traced(x);
    return traced.stats().plan.arena_bytes;
  };
  CHECK(arena(0) <= arena(INT64_MAX) - (3 * x.spec().bytes()));
  CHECK(arena(100 * x.spec().bytes()) == arena(INT64_MAX));
}

TEST_CASE("each weight is updated, in its own memory, as soon as its gradient exists") {
  const std::vector<Variable> weights = random_weights(8, {200, 200});
  const td::nn::Adam adam(weights);
  const auto step = td::trace([&](Tensor x) {
    td::Tape tape;
    for (const Variable& w : weights) x = td::linear(x, w);
    adam.minimize(tape, td::cross_entropy(x, td::tensor({0, 1})));
  });
  const void* memory = weights[3].value().data();
  step(td::randn({2, 200}));
  CHECK(step.stats().plan.arena_bytes < 3 * weights[0].spec().bytes());
  CHECK(weights[3].value().data() == memory);
}

TEST_CASE("random image programs give eager's results and gradients") {
  for (unsigned seed = 0; seed < 150; ++seed) {
    INFO("seed ", seed);
    const auto program = [seed](const Tensor& input) {
      std::mt19937 random(seed);
      Tensors made{input};
      const auto convolved = [&](const Tensor& x) {
        const auto outputs = static_cast<int64_t>(1 + (random() % 70));
        return td::conv2d(x, filters(outputs, x));
      };
      for (int step = 0; step < 9; ++step) {
        const Tensor x = made.back();
        const Tensor older = made[random() % made.size()];
        switch (random() % 8) {
          case 0: made.push_back(td::concat({x, td::tanh(older), td::tanh(x)}, 1)); break;
          case 1: made.push_back(td::concat({x, older}, 1)); break;
          case 2: made.push_back(td::leaky_relu(x * td::mean(td::square(older)), 0.3) + x); break;
          case 3:
            made.push_back(td::concat({x, td::relu6(convolved(td::sin(older)) * 9)}, 1));
            break;
          default:
            made.push_back(
                td::concat({x, convolved(normalised(random() % 3 == 0 ? older : x))}, 1));
        }
      }
      return td::sin(made.back());
    };
    // Only an epilogue's order of adding may differ.
    checked(with_gradients(program, {}), image(1 + (seed % 3), 1 + (seed % 4)), 1e-6,
            seed % 2 == 0 ? 0 : INT64_MAX);
  }
}
