// Wide accesses, fused reductions, epilogues in the library, and graphs whose operands move or
// whose checks fail. It runs on a GPU and on the stand-in, against the CPU's separate ops.
#include "tandem/tests/support/checks.h"

namespace {

using Function = std::function<Tensors(const Tensors&)>;

Tensors on_host(const Function& function, const Tensors& inputs) {
  const td::DeviceScope scope(td::cpu());
  Tensors moved;
  for (const Tensor& input : inputs) moved.push_back(input.to(td::cpu()));
  return function(moved);
}

// The third call is a replay.
void check_against_host(const Function& function, const Tensors& inputs, double tolerance,
                        const td::TraceOptions& options = {.poison_dead_memory = true}) {
  const Tensors expected = on_host(function, inputs);
  const auto traced = td::trace(function, options);
  for (int call = 0; call < 4; ++call) {
    const Tensors found = call == 0 ? function(inputs) : traced(inputs);
    for (size_t i = 0; i < expected.size(); ++i) {
      INFO("call ", call, ", result ", i);
      CHECK(found[i].spec().on(td::cpu()).shape() == expected[i].shape());
      CHECK(relative_error(found[i], expected[i]) <= tolerance);
    }
  }
}

// Dense, and `skipped` elements past an aligned address.
Tensor shifted(const Shape& shape, td::DType dtype, int64_t skipped) {
  const int64_t count = td::Spec(dtype, shape).numel();
  const Tensor memory = td::cast(td::randn({count + skipped}) * 9, dtype);
  return td::reshape(td::slice(memory, 0, skipped, count + skipped), shape);
}

Tensor channels_last(const Tensor& x) { return td::with_memory_order(x, {0, 2, 3, 1}); }

}  // namespace

TEST_CASE("large elementwise ops give the CPU's bits at any alignment, length and strides") {
  const Function mixed = [](const Tensors& x) {
    return Tensors{(x[0] * x[1]) + x[0], x[0] > x[1]};
  };
  for (const td::DType dtype : {td::bf16, td::f32, td::f64, td::i8}) {
    INFO(to_string(dtype));
    const auto draw = [&](const Shape& shape, int64_t skipped = 0) {
      return shifted(shape, dtype, skipped);
    };
    for (const int64_t skipped : {0, 1, 2})
      check_against_host(mixed, {draw({4099}), draw({4099}, skipped)}, 0);
    check_against_host(mixed, {draw({65, 64}), td::slice(draw({65, 67}), 1, 0, 64)}, 0);
    if (dtype != td::bf16) continue;
    check_against_host(mixed, {draw({64, 72}), td::transpose(draw({72, 64}))}, 0);
    check_against_host(mixed, {channels_last(draw({3, 16, 10, 10})), draw({16, 1, 1})}, 0);
    for (const int64_t side : {14, 15})
      check_against_host(mixed, {draw({3, 8, side, side}), draw({8, 1, 1})}, 0);
  }
}

TEST_CASE("large reductions agree with the CPU, and their bits do not depend on the alignment") {
  for (const int axis : {0, 1}) {
    const Function reduced = [&](const Tensors& x) {
      return Tensors{td::sum(x[0], axis), td::var(x[0], axis), td::max(x[0], axis),
                     td::argmin(x[0], axis)};
    };
    for (const Shape& shape : {Shape{136, 128}, axis == 0 ? Shape{2100, 8} : Shape{2, 8203}}) {
      const Tensor unaligned = shifted(shape, td::f32, 1);
      const Tensor aligned = unaligned * 1;
      check_against_host(reduced, {aligned}, 1e-6);
      const Tensors expected = reduced({aligned});
      for (size_t i = 0; const Tensor& found : reduced({unaligned}))
        CHECK(values(found) == values(expected[i++]));
    }
  }
}

TEST_CASE("a reduction takes in the elementwise ops on either side of it") {
  struct Case {
    Function function;
    std::string kernels;
  };
  const std::vector<Case> cases{
      {[](const Tensors& x) { return Tensors{td::sqrt(td::mean(td::square(x[0] - x[1]), 1)) + 1}; },
       "fused"},
      // What it reduces is needed too, and so is its own result.
      {[](const Tensors& x) {
         const Tensor product = x[0] * x[1];
         const Tensor spread = td::var(product, 0);
         return Tensors{product, spread, spread * x[1]};
       },
       "fused"},
      {[](const Tensors& x) { return Tensors{td::argmax(td::abs(x[0]), 0) * 2}; }, "fused"},
      // The division is over more points, and the addend is not ready in time.
      {[](const Tensors& x) { return Tensors{x[0] / td::sum(td::abs(x[0]), 1, true)}; },
       "fused divide"},
      {[](const Tensors& x) {
         const Tensor total = td::sum(x[0], 0);
         return Tensors{total + td::cumsum(x[1], 0)};
       },
       "sum cumsum add"},
      {[](const Tensors& x) { return Tensors{td::sum(td::transpose(x[0] + 1), 0)}; }, "add sum"}};
  for (const Shape& shape : {Shape{5, 3}, Shape{272, 64}}) {
    for (const auto& [function, kernels] : cases) {
      INFO(kernels);
      td::Graph graph;
      check_against_host(function, {td::randn(shape), td::randn({shape[1]})}, 2e-6,
                         keeping(graph, true));
      CHECK(kernels_in(graph) == kernels);
    }
  }
}

TEST_CASE("batch norm and its gradient, between convolutions, agree with the CPU's") {
  const Function step = [](const Tensors& in) {
    td::Tape tape;
    for (const Tensor& input : in) tape.watch(input);
    const td::BatchNormResult norm = td::batch_norm_training(in[0], in[1], in[2]);
    const Tensor loss = td::sum(td::square(td::conv2d(td::relu(norm.output), in[3])));
    Tensors results = tape.gradient(loss, {in[0], in[1], in[2]});
    results.insert(results.end(), {norm.mean, norm.variance});
    return results;
  };
  for (const Shape& shape : {Shape{2, 8, 3, 3}, Shape{8, 8, 16, 16}}) {
    const Tensor x = td::randn(shape) + 3;
    for (const Tensor& image : {x, channels_last(x)})
      check_against_host(step, {image, td::rand({8}) + 1, td::randn({8}), td::randn({2, 8, 1, 1})},
                         1e-5);
  }
}

TEST_CASE("a convolution's epilogue keeps NaN, and takes operands that start anywhere") {
  for (const int64_t channels : {3, 8}) {
    for (const int64_t skipped : {0, 1}) {
      const Tensor x = td::where(td::rand({2, channels, 4, 4}) < 0.02, not_a_number,
                                 td::randn({2, channels, 4, 4}));
      const Function layers = [](const Tensors& in) {
        return Tensors{td::conv2d(in[0], in[1], in[2]) + in[3],
                       td::relu(td::conv2d(in[0], -in[1], in[2]) + in[3]),
                       td::relu(td::conv2d(in[0] * not_a_number, in[1], in[2]))};
      };
      check_against_host(layers,
                         {x, td::randn({8, channels, 1, 1}), shifted({8}, td::f32, skipped),
                          td::randn({2, 8, 4, 4})},
                         2e-6);
    }
  }
}

TEST_CASE("replays follow arguments, results and weights that move, in ours and libraries' work") {
  const Tensor data = td::randn({40, 6});
  const Variable weight(td::randn({6, 6}));
  const auto function = [&](const Tensor& x) {
    const Tensor hidden = td::tanh(td::matmul(x, weight)) + x;
    Tensor chain = x;
    for (int i = 0; i < 6; ++i) chain = td::matmul(td::tanh(chain), weight) + td::cumsum(x, 1);
    return Tensors{td::matmul(hidden, weight), td::sum(hidden * x, 1), chain};
  };
  const auto traced = td::trace(function);
  std::vector<std::pair<Tensors, Tensors>> outcomes;
  Tensors old_weights;
  for (int64_t call = 0; call < 14; ++call) {
    if (call == 4 || call > 7) {
      old_weights.push_back(weight);
      weight.assign(td::randn({6, 6}) / 4);
    }
    const Tensor x = td::slice(data, 0, call, call + 4);
    outcomes.emplace_back(traced(x), function(x));
  }
  for (const auto& [found, expected] : outcomes) {
    for (size_t i = 0; i < found.size(); ++i) CHECK(relative_error(found[i], expected[i]) <= 1e-4);
  }
}

TEST_CASE("a replay throws its first bad index, and leaves every Variable as it was") {
  for (const bool poisons : {false, true}) {
    const Variable table(td::ones({5, 3}));
    const Variable log(td::zeros({4, 3}), false);
    const Variable product(td::zeros({2, 3}), false);  // A library writes this one.
    const auto step = td::trace(
        [&](const Tensor& rows, const Tensor& place) {
          const Tensor taken = td::take(table, rows, 0);
          log.assign_slice(0, place, td::sum(taken, 0, true));
          table.assign((table * 2) + 1);
          product.assign(td::matmul(taken, td::ones({3, 3})));
          return td::sum(taken);
        },
        td::TraceOptions{.poison_dead_memory = poisons});
    const auto state = [&] { return values(td::concat({table, log, product})); };
    double entry = 1;
    for (int call = 0; call < 5; ++call, entry = (2 * entry) + 1) {
      const Values before = state();
      check_error([&] { step(td::tensor({1, 1 << 30}), td::tensor(9)); },
                  {"take:", "index 1073741824"});
      check_error([&] { step(td::tensor({0, -5}), td::tensor(-70)); }, {"-70"});
      CHECK(state() == before);
      CHECK(same(step(td::tensor({0, -1}), td::tensor(call % 4)), {6 * entry}));
      CHECK(same(td::slice(log, 0, call % 4, (call % 4) + 1), Values(3, 2 * entry)));
      CHECK(same(product, Values(6, 3 * entry)));
    }
  }
}

TEST_CASE("a bad index stops a replay before a loop that it would keep going") {
  const Tensor limits = td::tensor({2.F, 3.F});
  const auto count = td::trace([&](const Tensor& which) {
    const Tensor limit = td::take(limits, which);
    return td::while_loop([&](const Tensor& x) { return x != limit; },
                          [](const Tensor& x) { return x + 1; }, td::zeros({}));
  });
  for (int call = 0; call < 3; ++call) {
    CHECK(same(count(td::tensor(1)), {3}));
    check_error([&] { count(td::tensor(2)); }, {"index 2"});
  }
}
