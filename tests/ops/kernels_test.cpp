// What the op table's small, ordinary values cannot reach.
#include <cmath>
#include <random>

#include "tandem/runtime/internal/philox.h"
#include "tandem/tests/ops/op_table.h"

TEST_CASE("vector math matches the C library across its range and at special values") {
  std::vector<float> points{0.F,   -0.F,  inf,   -inf,   not_a_number, 1e-42F,
                            88.7F, 88.8F, -87.F, -110.F, 3e38F,        -3e38F};
  for (int i = -300; i <= 300; ++i) {
    points.push_back(static_cast<float>(i) / 37);
    points.push_back(std::pow(1.3F, static_cast<float>(i)));
  }
  const std::vector<std::pair<Tensor (*)(const Tensor&), double (*)(double)>> functions{
      {td::exp, [](double x) { return std::exp(x); }},
      {td::log, [](double x) { return std::log(x); }},
      {td::log1p, [](double x) { return std::log1p(x); }},
      {td::tanh, [](double x) { return std::tanh(x); }},
      {td::erf, [](double x) { return std::erf(x); }},
      {td::sqrt, [](double x) { return std::sqrt(x); }},
      {td::sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }}};
  for (const auto& [function, meaning] : functions) {
    const Values actual = values(function(td::tensor(points)));
    for (size_t i = 0; i < points.size(); ++i) {
      INFO("at ", points[i]);
      CHECK(relative_error({actual[i]}, {static_cast<float>(meaning(points[i]))}) <=
            6e-7);  // Five ulps.
      CHECK(
          same(function(td::tensor({points[i]})), {actual[i]}));  // The tail rounds like the body.
    }
  }
}

TEST_CASE("convolutions that span several blocks of the GEMM core match sums of shifted products") {
  td::set_num_threads(2);
  for (const auto& [channels, filters, stride] :
       {std::tuple{70, 37, 1}, {33, 530, 2}, {300, 16, 2}}) {
    const Variable x{td::randn({2, channels, 13, 11})};
    const Variable w{td::randn({filters, channels, 3, 3})};
    td::Tape tape{td::persistent};
    const Tensor actual = td::conv2d(x, w, {}, {.stride = stride, .padding = 1});
    const Tensor padded = td::pad(td::cast(x, td::f64), {{0, 0}, {0, 0}, {1, 1}, {1, 1}});
    Tensor expected = td::zeros({}, td::f64);
    for_each_index({3, 3}, [&, step = stride](const Index& tap) {
      const Tensor pixels =
          td::slice(td::slice(padded, 2, tap[0], tap[0] + 13, step), 3, tap[1], tap[1] + 11, step);
      const Tensor weights = td::slice(td::slice(w, 2, tap[0], tap[0] + 1), 3, tap[1], tap[1] + 1);
      expected += td::sum(td::expand_dims(pixels, 1) * weights, 2);
    });
    CHECK(relative_error(actual, expected) <= 2e-6);
    const Tensors found = tape.gradient(td::sum(td::square(actual)), {x, w});
    const Tensors wanted = tape.gradient(td::sum(td::square(expected)), {x, w});
    CHECK(relative_error(found[0], wanted[0]) <= 2e-6);
    CHECK(relative_error(found[1], wanted[1]) <= 2e-6);
  }
}

TEST_CASE("matmul is right for random sizes and transposes on any thread count") {
  std::mt19937 random(7);
  const auto size = [&] {
    return static_cast<int64_t>(1 + (random() % (random() % 2 == 0 ? 9 : 600)));
  };
  const auto matrix = [&](int64_t rows, int64_t columns) {
    // Small whole numbers, so that no sum rounds and the results must be equal.
    const bool is_transposed = random() % 2 == 0;
    const Tensor entries =
        td::randint(-50, 50, is_transposed ? Shape{columns, rows} : Shape{rows, columns});
    return td::cast(is_transposed ? td::transpose(entries) : entries, td::f32);
  };
  for (int trial = 0; trial < 30; ++trial) {
    td::set_num_threads(1 + (trial % 3));
    const int64_t depth = size();
    const Tensor a = matrix(size(), depth);
    const Tensor b = matrix(depth, size());
    INFO(a.shape(), b.shape());
    const Tensor terms = td::expand_dims(td::cast(a, td::f64), 2) * b;
    CHECK(relative_error(td::matmul(a, b), td::sum(terms, 1)) == 0);
  }
}

TEST_CASE("long sums and far-off variances stay accurate") {
  CHECK(td::sum(td::full({1 << 24}, 0.1)).item<double>() ==
        doctest::Approx(0.1 * (1 << 24)).epsilon(1e-7));
  CHECK(td::mean(td::full({100'000}, 3, td::f16)).item<double>() == 3);
  const Tensor x = td::randn({5000, 3}) + 1e4;
  const Tensor variance = td::batch_norm_training(x, td::ones({3}), td::zeros({3})).variance;
  CHECK(relative_error(variance, td::var(td::cast(x, td::f64), 0)) <= 1e-5);
}

TEST_CASE("a long row times a matrix stays accurate in both of its layouts") {
  constexpr int64_t depth = 1 << 16;
  const Tensor row = td::full({1, depth}, 0.1F);
  for (const Tensor& matrix : {td::ones({depth, 19}), td::transpose(td::ones({19, depth}))})
    CHECK(relative_error(values(td::matmul(row, matrix)), Values(19, 0.1F * depth)) < 1e-5);

  // Terms of both signs. The largest of many sums is a steady scale, though any one may cancel.
  const Tensor mixed = td::randn({1, depth});
  for (const Tensor& matrix : {td::randn({depth, 19}), td::transpose(td::randn({19, depth}))}) {
    const Tensor terms = td::transpose(td::cast(mixed, td::f64)) * matrix;
    CHECK(relative_error(values(td::matmul(mixed, matrix)), values(td::sum(terms, 0))) < 2e-6);
  }
}

TEST_CASE("softmax and the extremes handle large values and NaN") {
  CHECK(same(td::softmax(td::tensor({1000.F, 1000.F, -inf})), {0.5, 0.5, 0}));
  CHECK(same(td::log_softmax(td::tensor({0.F, -1000.F})), {0, -1000}));
  CHECK(same(td::softmax(td::tensor({1.F, not_a_number})), {not_a_number, not_a_number}));
  CHECK(same(td::logsumexp(td::tensor({-inf, -inf})), {-inf}));
  const Tensor x =
      td::concat({td::ones({50}), td::tensor({not_a_number, 9.F, not_a_number}), td::ones({50})});
  CHECK(same(td::stack({td::max(x), td::min(x)}), {not_a_number, not_a_number}));
  CHECK(same(td::stack({td::argmax(x), td::argmin(x)}), {50, 50}));
  CHECK(same(td::isfinite(td::tensor({1.F, inf, not_a_number})), {1, 0, 0}));
}

TEST_CASE("random draws have the right distribution and ignore the thread count") {
  // The known-answer vectors published with Philox.
  CHECK(td::philox(0, 0, 0) ==
        std::array<uint32_t, 4>{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  CHECK(td::philox(~0ULL, ~0ULL, ~0ULL) ==
        std::array<uint32_t, 4>{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd});
  for (const td::DType dtype : {td::f32, td::f64, td::f16, td::bf16}) {
    const Tensor uniform = td::cast(td::rand({200'001}, dtype), td::f64);
    CHECK(td::all(td::logical_and(uniform >= 0, uniform < 1)).item<bool>());
    CHECK(std::abs(td::mean(uniform).item<double>() - 0.5) < 0.005);
    const Tensor normal = td::cast(td::randn({200'001}, dtype), td::f64);
    CHECK(std::abs(td::mean(normal).item<double>()) < 0.01);
    CHECK(std::abs(td::mean(td::abs(normal) < 1).item<double>() - 0.6827) < 0.006);
  }
  const Tensor dice = td::randint(1, 7, {1000});
  CHECK(same(td::stack({td::min(dice), td::max(dice)}), {1, 6}));
  td::set_num_threads(1);
  const Tensor alone = td::randn({100'000}, td::f32, td::Generator(3));
  td::set_num_threads(3);
  CHECK(relative_error(td::randn({100'000}, td::f32, td::Generator(3)), alone) == 0);
}

TEST_CASE("Winograd's convolutions and both their gradients match f64, and can be switched off") {
  struct Case {
    Shape image;
    int64_t outputs;
    td::Padding2d padding;
  };
  const auto all = [](const Tensors& in, const td::Padding2d& padding) {
    td::Tape tape;
    for (const Tensor& input : in) tape.watch(input);
    const Tensor y = td::conv2d(in[0], in[1], in[2], {.padding = padding});
    const Tensor upstream =
        td::cast(td::sin(td::square(td::reshape(td::arange(y.numel()), y.shape()))), y.dtype());
    Tensors results = tape.gradient(td::sum(y * upstream), in);
    results.push_back(
        td::relu(td::conv2d(in[0], in[1], in[2], {.padding = padding}) + td::tanh(y)));
    results.push_back(y);
    return results;
  };
  for (const Case& entry : {Case{{1, 16, 14, 15}, 144, 1}, Case{{3, 80, 29, 30}, 48, 0},
                            Case{{2, 32, 9, 17}, 16, {0, 3, 4, 1}}}) {
    const Tensors in{td::randn(entry.image),
                     td::transpose(td::randn({3, 3, entry.image[1], entry.outputs})),
                     td::randn({entry.outputs})};
    const Tensors exact =
        all({td::cast(in[0], td::f64), td::cast(in[1], td::f64), td::cast(in[2], td::f64)},
            entry.padding);
    const auto traced = td::trace([&](const Tensors& x) { return all(x, entry.padding); },
                                  {.poison_dead_memory = true});
    for (const int threads : {1, 3, 18}) {
      td::set_num_threads(threads);
      td::set_winograd(false);
      const Tensors direct = traced(in);
      td::set_winograd(true);
      const Tensors found = traced(in);
      for (const size_t i : {0, 1, 4}) {
        INFO(entry.image, ", result ", i);
        // The transforms add and subtract terms several times larger than the result.
        CHECK(relative_error(found[i], exact[i]) <= 1e-5);
        CHECK(relative_error(found[i], direct[i]) > 0);
      }
      CHECK(relative_error(found[3], all(in, entry.padding)[3]) == 0);
    }
  }
}

TEST_CASE("conv_transpose2d is the adjoint of conv2d") {
  const td::ConvOptions options{
      .stride = {2, 3}, .padding = {1, 0, 2, 1}, .dilation = {2, 1}, .groups = 2};
  const Tensor x = td::randn({2, 4, 9, 10}, td::f64);
  const Tensor weight = td::randn({6, 2, 3, 2}, td::f64);
  const Tensor y = td::conv2d(x, weight, {}, options);
  const Tensor upstream = td::randn(y.shape(), td::f64);
  const Tensor back = td::conv_transpose2d(upstream, weight, {}, options, {1, 2});
  REQUIRE(back.shape() == x.shape());
  CHECK(relative_error(td::sum(back * x), td::sum(upstream * y)) < 1e-12);
  check_error([&] { td::conv_transpose2d(upstream, weight, {}, options, 2); },
              {"less than the stride"});
  check_error([&] { td::conv_transpose2d(x, weight); }, {"does not suit"});
}

TEST_CASE("every kernel's epilogue matches the separate ops in f64") {
  struct Case {
    Shape image, weight;
    td::ConvOptions options;
  };
  const Tensor poison = td::tensor(not_a_number);
  for (const Case& entry : {
           Case{{1, 450, 9, 7}, {37, 450, 1, 1}, {}},                           // Two depth blocks.
           Case{{1, 32, 7, 7}, {160, 32, 3, 3}, {.padding = 1}},                // Tiles of two.
           Case{{1, 16, 14, 13}, {272, 16, 3, 3}, {.padding = 1}},              // Shared columns.
           Case{{2, 16, 41, 38}, {32, 16, 3, 3}, {.padding = 1}},               // Shared tiles.
           Case{{1, 64, 47, 45}, {48, 64, 3, 3}, {.stride = 2, .padding = 1}},  // Strided.
           Case{{1, 64, 48, 48}, {80, 64, 3, 3}, {.stride = 2, .padding = {0, 1, 0, 1}}},
           Case{{2, 3, 30, 33}, {20, 3, 7, 7}, {.stride = 2, .padding = 3}},
           Case{{2, 55, 11, 19}, {55, 1, 3, 3}, {.padding = 1, .groups = 55}},  // Depthwise.
           Case{{1, 48, 7, 13}, {48, 1, 5, 5}, {.padding = 2, .groups = 48}},
           Case{{1, 64, 9, 7}, {64, 4, 3, 3}, {.padding = 1, .groups = 16}},
           Case{{1, 256, 6, 5}, {70, 128, 3, 3}, {.padding = 1, .groups = 2}},  // Large groups.
           Case{{1, 37, 9, 30},
                {37, 1, 5, 2},
                {.stride = {1, 2}, .padding = {6, 1, 4, 0}, .dilation = {1, 3}, .groups = 37}},
       }) {
    INFO(entry.image, entry.weight);
    const auto finished = [&](const Tensors& in) {
      // The pools put the addends and the result in the arena, where they may share memory.
      const Tensor residual = td::max_pool2d(in[3] + 1, 1);
      const Tensor skip = td::max_pool2d(in[3] * 2, 1);
      const Tensor sums = td::conv2d(in[0], in[1], in[2], entry.options);
      return td::max_pool2d(td::minimum(td::leaky_relu(sums + residual, 0.25), 9) + skip, 1);
    };
    Tensors in{td::randn(entry.image), td::randn(entry.weight), td::randn({entry.weight[0]})};
    in.push_back(td::sin(td::conv2d(in[0], in[1], {}, entry.options)));
    Tensors wide;
    for (const Tensor& operand : in) wide.push_back(td::cast(operand, td::f64));
    const double largest_sum =
        td::max(td::abs(td::conv2d(wide[0], wide[1], {}, entry.options))).item<double>();
    for (const int threads : {1, 3}) {
      td::set_num_threads(threads);
      td::Graph graph;
      td::TraceOptions options = keeping(graph);
      options.poison_dead_memory = true;
      const auto traced =
          td::trace([&](const Tensors& x) { return td::negative(finished(x)); }, options);
      // Winograd's bound, which is relative to the sums.
      CHECK(td::max(td::abs(traced(in) + finished(wide))).item<double>() <= 1e-5 * largest_sum);
      CHECK(kernels_in(graph).ends_with("conv2d max_pool2d negative"));
      CHECK(td::all(td::isnan(traced(Tensors{in[0], in[1], in[2] + poison, in[3]}))).item<bool>());
    }
  }
}

TEST_CASE("every kernel runs a formula of any operands as eager does") {
  using Product = std::function<Tensor(const Tensor&, const Tensor&)>;
  const auto convolution = [](const td::ConvOptions& options) -> Product {
    return [=](const Tensor& x, const Tensor& w) { return td::conv2d(x, w, {}, options); };
  };
  const Product transposed = [](const Tensor& x, const Tensor& w) {
    return td::conv_transpose2d(x, w, {}, {.stride = 2});
  };
  const std::vector<std::tuple<Shape, Shape, Product>> cases{
      {{130, 400}, {400, 530}, td::matmul},
      {{3, 1, 70}, {70, 1100}, td::matmul},
      {{2, 3, 9, 5}, {3, 5, 7}, td::matmul},
      {{3, 140000}, {140000, 2}, td::matmul},  // In slabs.
      {{70000, 40}, {40, 24}, td::matmul},     // In 16 bits, by pieces.
      {{1, 16, 14, 13}, {272, 16, 3, 3}, convolution({.padding = 1})},
      {{2, 16, 41, 38}, {32, 16, 3, 3}, convolution({.padding = 1})},
      {{2, 12, 9, 11}, {18, 4, 3, 3}, convolution({.stride = 2, .groups = 3})},
      {{2, 55, 11, 19}, {55, 1, 3, 3}, convolution({.padding = 1, .groups = 55})},
      {{2, 5, 6, 7}, {5, 19, 3, 3}, transposed}};
  for (const auto& [left, right, product] : cases) {
    for (const td::DType dtype : {td::f32, td::f64, td::bf16}) {
      INFO(left, right, to_string(dtype));
      td::set_num_threads(dtype == td::f64 ? 1 : 3);
      const auto random = [&](const Shape& shape) { return td::cast(td::randn(shape), dtype); };
      // One large value sends some of Winograd's outputs to the plain sum.
      const Tensor spike = td::where(td::rand(left) < 1e-3, 1e4, 1);
      Tensors in{td::cast(random(left) * spike, dtype), random(right)};
      const Tensor sums = product(in[0], in[1]);
      Shape column = sums.shape();
      column[column.size() - 1] = 1;
      in.insert(in.end(), {td::sin(sums), random(column), random({sums.size(-1)}) > 0});
      const auto function = [&product = product](const Tensors& x) {
        const Tensor y = td::gelu(td::relu(product(x[0], x[1])) - 1);
        return td::where(x[4], td::floor(y) * x[3], td::multiply_add(y, y, x[2]));
      };
      td::Graph graph;
      td::TraceOptions options = keeping(graph);
      options.poison_dead_memory = true;
      CHECK(relative_error(td::trace(function, options)(in), function(in)) == 0);
      CHECK(kernels_in(graph).find("fused") == std::string::npos);
    }
  }
}

TEST_CASE("an epilogue's scale and bounds give eager's bits, with zeros of either sign and NaN") {
  const Tensor weight = td::randn({400, 37});
  const Tensor scale = td::where(td::arange(37) % 3 == 0, -0.0, td::randn({37}));
  const Tensor x = td::where(td::rand({13, 400}) < 5e-4, not_a_number, td::randn({13, 400}));
  for (const double least : {0.0, -0.0, -2.5, 9.0, double{not_a_number}}) {
    const auto function = [&](const Tensor& rows, const Tensor& skip) {
      return td::clip(scale * td::matmul(rows, weight), least, 6) + skip;
    };
    for (const int64_t count : {1, 13}) {
      const Tensor rows = td::slice(x, 0, 0, count);
      const Tensor skip = td::full({count, 37}, -0.0);
      const Tensor graph = td::trace(function)(rows, skip);
      const Tensor eager = function(rows, skip);
      INFO(least, " for ", count, " rows");
      CHECK(td::all(td::where(td::isnan(eager), td::isnan(graph), 1 / graph == 1 / eager))
                .item<bool>());
    }
  }
}

TEST_CASE("one row times a matrix is right in both of its layouts") {
  td::set_num_threads(3);
  for (const auto& [depth, columns] : {std::pair{3, 5}, {67, 1}, {128, 4100}, {1031, 43}}) {
    for (const int64_t batch : {1, 3, 4}) {
      // Small whole numbers, so that no sum rounds.
      const auto entries = [](const Shape& shape) {
        return td::cast(td::randint(-50, 50, shape), td::f32);
      };
      const Tensor a = entries({batch, 1, depth});
      for (const Tensor& b :
           {entries({batch, depth, columns}), td::swapaxes(entries({batch, columns, depth}), 1, 2),
            td::transpose(entries({columns, depth}))}) {
        const Tensor terms = td::swapaxes(td::cast(a, td::f64), 1, 2) * b;
        CHECK(relative_error(td::matmul(a, b), td::sum(terms, 1, true)) == 0);
      }
    }
  }
}

TEST_CASE("long fused runs give eager's bits, whichever operand they carry") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    const auto program = [seed](const Tensors& in) {
      std::mt19937 random(seed);
      Tensors made = in;
      const auto pick = [&] {
        return random() % 2 == 0 ? made.back() : made[random() % made.size()];
      };
      for (int step = 0; step < 12; ++step) {
        const Tensor a = pick();
        const Tensor b = pick();
        const Tensor c = pick();
        const Tensors choices{a + b,
                              a - b,
                              a * b,
                              a / b,
                              td::maximum(a, b),
                              td::minimum(a, b),
                              td::multiply_add(a, b, c),
                              -a,
                              td::sqrt(td::abs(a)),
                              td::relu(a),
                              td::leaky_relu(a),
                              td::tanh(a),
                              td::where(a < b, c, 1)};
        made.push_back(choices[random() % choices.size()]);
      }
      return Tensors{made.back(), made[random() % made.size()]};
    };
    const Tensors in{
        td::randn({}), td::randn({150}), td::randn({29, 1}),
        seed % 2 == 0 ? td::randn({29, 150}) : td::slice(td::randn({29, 170}), 1, 9, 159),
        td::randn({29, 150})};
    const Tensors found = td::trace(program)(in);
    const Tensors wanted = program(in);
    INFO("seed ", seed);
    for (size_t i = 0; i < wanted.size(); ++i) CHECK(same(found[i], values(wanted[i])));
  }
}

TEST_CASE("kernels repeat their bits, whichever thread takes a task") {
  td::set_num_threads(5);
  const Variable x{td::randn({4, 32, 50, 50})};
  for (const int64_t side : {1, 3}) {
    const Variable w{td::randn({48, 32, side, side})};
    const auto gradients = [&] {
      td::Tape tape;
      return tape.gradient(td::sum(td::square(td::conv2d(x, w))), {x, w});
    };
    const Tensors first = gradients();
    for (int run = 0; run < 5; ++run) {
      const Tensors again = gradients();
      for (const size_t i : {0, 1}) CHECK(td::all(again[i] == first[i]).item<bool>());
    }
  }
}

TEST_CASE("an average pool keeps infinities") {
  const Tensor x = td::tensor({inf, -inf, 1.F}, {1, 3, 1, 1});
  CHECK(same(td::avg_pool2d(td::broadcast_to(x, {1, 3, 2, 2}), 2), {inf, -inf, 1}));
}
