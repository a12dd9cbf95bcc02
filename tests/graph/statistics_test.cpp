// Per-channel sums in a convolution's epilogue, and shared between concats.
#include "tandem/ops/internal/fusion.h"
#include "tandem/tests/support/checks.h"

namespace {

using Function = std::function<Tensors(const Tensors&)>;

struct Problem {
  Shape image;
  int64_t outputs, side;
  td::ConvOptions options;

  Tensors operands() const {
    return {td::with_memory_order(td::randn(image), {0, 2, 3, 1}),
            td::randn({outputs, image[1] / options.groups, side, side}) * 0.1};
  }
};

// Several blocks of rows and of columns; phases; groups; each form of Winograd's method, with
// shared columns too; and kernels that leave the sums to a pass of their own.
std::vector<Problem> problems() {
  return {{{2, 5, 13, 11}, 7, 1, {}},
          {{1, 6, 12, 12}, 530, 1, {}},
          {{2, 37, 9, 10}, 19, 3, {.stride = 2, .padding = 1}},
          {{2, 8, 8, 8}, 12, 1, {.stride = 2}},
          {{2, 6, 5, 5}, 10, 1, {.groups = 2}},
          {{3, 48, 19, 21}, 16, 3, {.padding = 1}},
          {{1, 48, 13, 14}, 144, 3, {.padding = 1}},
          {{1, 48, 7, 7}, 16, 3, {.padding = 1}},
          {{2, 3, 9, 9}, 8, 3, {}},
          {{2, 8, 6, 6}, 8, 3, {.groups = 8}}};
}

td::BatchNormResult normalised(const Tensor& x, double eps = 1e-5) {
  return td::batch_norm_training(x, td::full({x.size(1)}, 1.5, td::compute_dtype(x.dtype())),
                                 td::full({x.size(1)}, 0.25, td::compute_dtype(x.dtype())), eps);
}

Tensors in_f64(Tensors tensors) {
  for (Tensor& x : tensors) x = td::cast(x, td::f64);
  return tensors;
}

// The result, and the gradients of an uneven sum of it.
Function with_gradients(const std::function<Tensor(const Tensors&)>& function) {
  return [=](const Tensors& in) {
    td::Tape tape;
    for (const Tensor& x : in) tape.watch(x);
    const Tensor y = function(in);
    const Tensor weights = td::reshape(td::sin(td::arange(y.numel())), y.shape());
    const td::TensorList gradients =
        tape.gradient(td::sum(y * td::cast(weights, y.dtype())),
                      td::PoolVector<td::GradientSource>(in.begin(), in.end()));
    Tensors results(gradients.begin(), gradients.end());
    results.push_back(y);
    return results;
  };
}

// The reductions that are epilogues, in order.
std::string reductions_in(const td::Graph& graph) {
  std::string names;
  for (const td::Node& node : graph.nodes) {
    const auto* fusion = node.attrs.find<td::detail::Fusion>();
    if (fusion != nullptr && fusion->reduction)
      names.append(names.empty() ? "" : " ").append(fusion->reduction->op->name);
  }
  return names;
}

// The compiled graph, after checking it against eager in f64, and that it repeats its bits.
td::Graph checked(const Function& function, const Tensors& in, bool fuses = true) {
  td::Graph graph;
  td::TraceOptions options = keeping(graph);
  options.fuse_statistics = fuses;
  const auto traced = td::trace(function, options);
  const Tensors found = traced(in);
  const Tensors again = traced(in);
  const Tensors wanted = function(in_f64(in));
  for (size_t i = 0; i < wanted.size(); ++i) {
    INFO("result ", i);
    CHECK(relative_error(found[i], wanted[i]) < 2e-5);  // The bound of Winograd's method, twice.
    CHECK(relative_error(again[i], found[i]) == 0);
  }
  return graph;
}

}  // namespace

TEST_CASE("batch norm's sums, forward and backward, are the last step of a convolution") {
  td::manual_seed(1);
  td::set_kernel_library(td::KernelLibrary::builtin);
  int trial = 0;
  for (const Problem& problem : problems()) {
    td::set_num_threads(1 + (++trial % 3));
    INFO(problem.image, " to ", problem.outputs);
    const Function function = with_gradients([&](const Tensors& x) {
      return normalised(td::conv2d(td::tanh(normalised(x[0]).output), x[1], {}, problem.options))
          .output;
    });
    CHECK(reductions_in(checked(function, problem.operands())) == "channel_moments channel_sums");
  }
}

TEST_CASE("an epilogue's moments have eager's bits, also far from zero and when not finite") {
  td::manual_seed(2);
  td::set_num_threads(2);
  for (const Problem& problem : problems()) {
    for (const float offset : {0.F, 1e4F, 1e30F, inf}) {
      INFO(problem.image, " about ", offset);
      const Function function = [&](const Tensors& x) {
        const Tensor y = td::conv2d(x[0], x[1], x[2], problem.options);
        const auto [output, mean, variance] = normalised(y);
        return Tensors{y, output, mean, variance};
      };
      Tensors in = problem.operands();
      in.push_back(td::where(td::arange(problem.outputs) % 2 == 0, offset, td::zeros({})));
      const Tensors found = td::trace(function, {.poison_dead_memory = true})(in);
      const Tensors eager = function(in);
      for (size_t i = 0; i < found.size(); ++i) CHECK(relative_error(found[i], eager[i]) == 0);
      if (offset > 1e4F) continue;
      const Tensor y = td::cast(found[0], td::f64);
      const Tensor mean = td::mean(y, {0, 2, 3}, true);
      CHECK(relative_error(found[2], td::flatten(mean)) < 1e-7);
      CHECK(relative_error(found[3], td::mean(td::square(y - mean), {0, 2, 3})) < 1e-7);
    }
  }
}

TEST_CASE("a bias's gradient is the last step of the next layer's input gradient") {
  td::manual_seed(3);
  const Function function = with_gradients(
      [](const Tensors& x) { return td::conv2d(td::tanh(td::conv2d(x[0], x[1], x[3])), x[2]); });
  const Tensors in{td::randn({2, 5, 12, 13}), td::randn({9, 5, 1, 1}), td::randn({4, 9, 1, 1}),
                   td::randn({9})};
  CHECK(reductions_in(checked(function, in)) == "sum");
  CHECK(reductions_in(checked(function, in, false)).empty());
}

TEST_CASE("other sums stay apart from a convolution") {
  td::manual_seed(4);
  const Tensors in = problems()[0].operands();
  const auto reductions = [&](const std::function<Tensor(const Tensor&)>& rest, const Tensors& x) {
    return reductions_in(
        checked([&](const Tensors& own) { return Tensors{rest(td::conv2d(own[0], own[1]))}; }, x));
  };
  const auto by_channel = [](const Tensor& y) { return td::sum(y, {0, 2, 3}, true); };
  CHECK(reductions(by_channel, in) == "sum");
  CHECK(reductions(by_channel, in_f64(in)).empty());
  CHECK(reductions([](const Tensor& y) { return td::sum(y, {2, 3}); }, in).empty());
  CHECK(reductions([](const Tensor& y) { return normalised(td::max_pool2d(y, 2)).mean; }, in)
            .empty());
  // A convolution takes only one.
  CHECK(reductions([&](const Tensor& y) { return td::flatten(by_channel(y)) + normalised(y).mean; },
                   in)
            .find(' ') == std::string::npos);
}

TEST_CASE("concats that grow take each piece's moments once") {
  td::manual_seed(5);
  const Tensors in{Problem{{2, 5, 41, 42}, 1, 1, {}}.operands()[0], td::randn({4, 5, 1, 1}),
                   td::randn({4, 9, 1, 1}), td::randn({4, 13, 1, 1})};
  const auto widths_of_moments = [&](bool shares_eps) {
    const Function function = with_gradients([&](const Tensors& x) {
      Tensor all = x[0];
      for (int layer = 1; layer <= 3; ++layer) {
        const Tensor y = td::relu(normalised(all, shares_eps ? 1e-5 : 1e-5 * layer).output);
        all = td::concat({all, td::conv2d(y, x[layer])}, 1);
      }
      return normalised(all, shares_eps ? 1e-5 : 1e-4).output;
    });
    const td::Graph graph = checked(function, in);
    Values widths;
    for (const td::Node& node : graph.nodes) {
      if (node.op == &td::ops::channel_moments)
        widths.push_back(static_cast<double>(graph.values[node.outputs[0]].numel()));
    }
    return widths;
  };
  CHECK(widths_of_moments(true) == Values{5});
  CHECK(widths_of_moments(false) == Values{5, 9, 13, 17});
}
