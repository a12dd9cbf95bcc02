// Winograd's method beside values of very different sizes. The reference is the plain sum in f64.
#include <cmath>

#include "tandem/tests/support/checks.h"

namespace {

struct Problem {
  Shape image;
  int64_t outputs;
  td::ConvOptions options;
  int64_t side = 3;
};

// Tiles of four, with shared tiles and shared columns; tiles of two; a stride; wide padding;
// and filters of five.
std::vector<Problem> problems() {
  return {{{1, 16, 32, 32}, 16, {}},
          {{1, 16, 13, 14}, 144, {.padding = 1}},
          {{1, 32, 7, 7}, 16, {.padding = 1}},
          {{1, 64, 47, 48}, 16, {.stride = 2, .padding = 1}},
          {{2, 16, 9, 10}, 80, {.padding = {0, 3, 4, 2}}},
          {{1, 16, 13, 12}, 32, {.padding = 2}, 5},
          {{1, 32, 9, 11}, 96, {.padding = {0, 3, 5, 1}}, 5}};
}

// The image, the weight and the upstream gradient. They are positive, so that no result cancels.
Tensors operands_of(const Problem& problem) {
  const Tensor x = td::rand(problem.image) + 0.5;
  const Tensor w =
      (td::rand({problem.outputs, problem.image[1], problem.side, problem.side}) + 0.5) * 0.1;
  return {x, w, td::rand(td::conv2d(x, w, {}, problem.options).shape()) + 0.5};
}

// The convolution, with a residual that it may overwrite, and both gradients.
Tensors results_of(const Tensors& in, const td::ConvOptions& options) {
  td::Tape tape;
  tape.watch(in[0]);
  tape.watch(in[1]);
  const Tensor y = td::conv2d(in[0], in[1], {}, options);
  Tensors results = tape.gradient(td::sum(y * in[2]), {in[0], in[1]});
  results.push_back(-(y + td::abs(td::tanh(td::with_memory_order(in[2], {0, 2, 3, 1})))));
  return results;
}

void check_each_result(const Tensors& in, const td::ConvOptions& options) {
  td::set_kernel_library(td::KernelLibrary::builtin);
  const auto function = [&](const Tensors& x) { return results_of(x, options); };
  const Tensors exact =
      function({td::cast(in[0], td::f64), td::cast(in[1], td::f64), td::cast(in[2], td::f64)});
  const Tensors found = td::trace(function, {.poison_dead_memory = true})(in);
  for (size_t i = 0; i < exact.size(); ++i) {
    const Tensor wanted = td::cast(exact[i], td::f32);
    const Tensor is_close =
        td::logical_and(td::isfinite(wanted), td::abs(found[i] - wanted) <= td::abs(wanted) * 1e-4);
    const Tensor is_same =
        td::logical_or(found[i] == wanted, td::logical_and(td::isnan(found[i]), td::isnan(wanted)));
    INFO("result ", i);
    CHECK(td::sum(td::logical_not(td::logical_or(is_close, is_same))).item<int>() == 0);
  }
}

Tensor with_value(const Tensor& x, int64_t place, double value) {
  return td::where(td::reshape(td::arange(x.numel()), x.shape()) == place, value, x);
}

}  // namespace

TEST_CASE("one large value in any operand spoils no other result of Winograd's method") {
  td::manual_seed(1);
  int trial = 0;
  for (const Problem& problem : problems()) {
    for (size_t operand = 0; operand < 3; ++operand) {
      for (const double value : Values{1e2, 1e3, 1e4, 1e6, 1e9, 1e33, HUGE_VAL, not_a_number}) {
        td::set_num_threads(1 + (++trial % 3));
        Tensors in = operands_of(problem);
        // A corner is what some taps never meet.
        const int64_t place =
            trial % 2 == 0 ? 0 : td::randint(0, in[operand].numel(), {}).item<int64_t>();
        INFO(problem.image, ", operand ", operand, " has ", value, " at ", place);
        in[operand] = with_value(in[operand], place, value);
        check_each_result(in, problem.options);
      }
    }
  }
}

TEST_CASE("Winograd's method keeps small and empty regions beside large ones") {
  td::manual_seed(2);
  td::set_num_threads(2);
  for (const Problem& problem : problems()) {
    for (const double level : {1e-2, 1e-3, 1e-6, 0.0}) {
      INFO(problem.image, " times ", level);
      Tensors in = operands_of(problem);
      for (const size_t i : {0, 2})
        in[i] = td::where(td::arange(in[i].size(3)) < 5, in[i], in[i] * level);
      check_each_result(in, problem.options);
    }
  }
}

TEST_CASE("a large value that meets a zero in Winograd's method adds nothing") {
  td::manual_seed(3);
  for (const Problem& problem : problems()) {
    INFO(problem.image);
    Tensors in = operands_of(problem);
    in[0] = with_value(in[0], (4 * problem.image[3]) + 5, 1e9);
    const int64_t taps = problem.side * problem.side;
    in[1] *= td::reshape(td::arange(taps) == taps / 2, {problem.side, problem.side});
    in[2] *= td::rand(in[2].shape()) < 0.5;
    check_each_result(in, problem.options);
  }
}
