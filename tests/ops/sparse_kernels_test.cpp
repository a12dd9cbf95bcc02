// Products whose left operand is mostly zeros, which the GEMM core passes over.
#include "tandem/tests/support/checks.h"

namespace {

Tensor with_zeros(const Shape& shape, double share) {
  return td::where(td::rand(shape) < share, 0, td::randn(shape));
}

// A product with a bias, a residual and a ReLU, and the weight's gradient.
Tensors results_of(const Tensors& in, int64_t stride) {
  td::Tape tape;
  tape.watch(in[1]);
  const Tensor y = in[0].rank() == 2 ? td::matmul(in[0], in[1]) + in[2]
                                     : td::conv2d(in[0], in[1], in[2], {.stride = stride});
  const Tensor upstream =
      td::cast(td::reshape(td::sin(td::arange(y.numel())), y.shape()), y.dtype());
  return {td::relu(y + upstream), tape.gradient(td::sum(y * upstream), {in[1]})[0]};
}

struct Problem {
  Shape x, weight;
  int64_t stride = 1;

  Tensors operands(double share) const {
    return {with_zeros(x, share), td::randn(weight), td::randn({weight[x.size() == 2 ? 1 : 0]})};
  }
};

// Depths of part of a word, of several and of several blocks; columns with and without a rest.
std::vector<Problem> problems() {
  return {{{37, 20}, {20, 128}},
          {{130, 420}, {420, 200}},
          {{2, 64, 9, 9}, {128, 64, 1, 1}},
          {{3, 150, 13, 11}, {330, 150, 1, 1}},
          {{2, 19, 15, 15}, {130, 19, 3, 3}, 2}};
}

}  // namespace

TEST_CASE("a product that passes over zeros has the bits of one that does not") {
  td::manual_seed(1);
  td::set_kernel_library(td::KernelLibrary::builtin);
  int trial = 0;
  for (const Problem& problem : problems()) {
    for (const double share : {0.4, 0.8}) {
      td::set_num_threads(1 + (++trial % 3));
      INFO(problem.x, " with ", share, " zeros");
      const auto function = [&](const Tensors& x) { return results_of(x, problem.stride); };
      const auto traced = td::trace(function, {.poison_dead_memory = true});
      Tensors in = problem.operands(share);
      const Tensors found = traced(in);
      const Tensors exact =
          function({td::cast(in[0], td::f64), td::cast(in[1], td::f64), td::cast(in[2], td::f64)});
      // Too small to change a sum, and yet no zero.
      in[0] = td::where(in[0] == 0, 1e-25, in[0]);
      const Tensors dense = traced(in);
      for (size_t i = 0; i < found.size(); ++i) {
        CHECK(relative_error(found[i], exact[i]) < 2e-6);
        CHECK(td::max(td::abs(found[i] - dense[i])).item<double>() < 1e-20);
      }
    }
  }
}

TEST_CASE("zero times an infinite weight is NaN, and a NaN is no zero") {
  td::manual_seed(2);
  td::set_kernel_library(td::KernelLibrary::builtin);
  for (const Problem& problem : problems()) {
    for (const size_t operand : {0, 1}) {
      for (const float value : {inf, not_a_number}) {
        INFO(problem.x, ", operand ", operand, " has ", value);
        Tensors in = problem.operands(0.8);
        const Tensor places = td::reshape(td::arange(in[operand].numel()), in[operand].shape());
        in[operand] = td::where(places == td::randint(0, places.numel(), {}), value, in[operand]);
        const Tensors found = results_of(in, problem.stride);
        for (Tensor& x : in) x = td::cast(x, td::f64);
        const Tensors exact = results_of(in, problem.stride);
        for (size_t i = 0; i < found.size(); ++i) CHECK(relative_error(found[i], exact[i]) < 2e-6);
      }
    }
  }
}
