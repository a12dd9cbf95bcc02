// Where a formula, a dtype or a mask could lose the answer. The expected values are PyTorch's, or
// follow from arithmetic.
#include <cmath>

#include "tandem/tests/support/checks.h"

namespace {

using Function = std::function<Tensor(const Tensors&)>;
using In = const Tensors&;

void check_modes(const Function& function, In inputs, const Values& expected,
                 double tolerance = 0) {
  for (const td::Mode mode : modes) {
    const Values found = values(td::trace(function, mode)(inputs));
    INFO(to_string(mode), " gave ", found, " for ", expected);
    CHECK(relative_error(found, expected) <= tolerance);
  }
}

void check_refused(const Function& function, In inputs, const std::vector<std::string>& error) {
  for (const td::Mode mode : modes)
    check_error([&] { values(td::trace(function, mode)(inputs)), td::sync(); }, error);
}

// Of the result's sum, by one input.
Function derivative(const Function& function, size_t input = 0) {
  return [=](In x) {
    td::Tape tape;
    tape.watch(x[input]);
    return tape.gradient(td::sum(function(x)), x[input]);
  };
}

Tensor floats(const Values& list, const Shape& shape, td::DType dtype = td::f32) {
  return td::cast(td::tensor(list, shape), dtype);
}

Tensor floats(const Values& list) { return floats(list, {std::ssize(list)}); }

Tensor logistic_loss(In x) {
  return td::binary_cross_entropy_with_logits(x[0], x[1], td::Reduction::none);
}

Tensor masked_attention(In x) {
  return td::scaled_dot_product_attention(x[0], x[1], x[2], {.mask = x[3]});
}

// How far the memory in use rises during the call.
size_t peak_of(const std::function<void()>& call) {
  const size_t before = td::memory_stats().in_use_bytes;
  td::reset_peak_memory();
  call();
  return td::memory_stats().peak_bytes - before;
}

}  // namespace

TEST_CASE("higher derivatives are right where a formula changes sides") {
  const auto second = [](const Function& f) { return derivative(derivative(f)); };
  const Function softplus = [](In x) { return td::softplus(x[0]); };
  check_modes(second(softplus), {floats({0, -0.0})}, {0.25, 0.25});
  check_modes(second(second(softplus)), {floats({0})}, {-0.125});
  check_modes(second(logistic_loss), {floats({0, 0}), floats({1, 0})}, {0.25, 0.25});
  check_modes(derivative(derivative(logistic_loss), 1), {floats({0, 2}), floats({1, 1})}, {-1, -1});
  check_modes(second([](In x) { return td::huber_loss(x[0], x[1], 1, td::Reduction::sum); }),
              {floats({0, 0.5, 1, -2}), td::zeros({4})}, {1, 1, 0, 0});
  const Function power = [](In x) { return td::pow(x[0], x[1]); };
  check_modes(second(power), {td::zeros({4}), floats({0, 1, 2, 3})}, {0, 0, 2, 0});
  check_modes(derivative(derivative(power), 1), {floats({2}), floats({0})}, {0.5});
}

TEST_CASE("the gradients at corners are PyTorch's") {
  const Tensor x = floats({0, 3, 6, 7});
  check_modes(derivative([](In in) { return td::relu6(in[0]); }), {x}, {0, 1, 0, 0});
  check_modes(derivative([](In in) { return td::relu(in[0]); }), {x}, {0, 1, 1, 1});
  check_modes(derivative([](In in) { return td::leaky_relu(in[0], 0.5); }), {x}, {0.5, 1, 1, 1});
  check_modes(derivative([](In in) { return td::abs(in[0]); }), {x}, {0, 1, 1, 1});
  check_modes(derivative([](In in) { return td::clip(in[0], 0, 6); }), {x}, {1, 1, 1, 0});
  check_modes(derivative([](In in) { return td::minimum(in[0], 6); }), {x}, {1, 1, 0.5, 0});
  check_modes(derivative([](In in) { return td::max(in[0]); }), {floats({2, 1, 2})}, {0.5, 0, 0.5});
  check_modes(derivative([](In in) { return td::max(in[0]) * 0x1p20; }),
              {td::ones({1 << 17}, td::bf16)}, Values(1 << 17, 8));
}

TEST_CASE("attention forms its scores in f32") {
  const Function attend = [](In x) { return td::scaled_dot_product_attention(x[0], x[1], x[2]); };
  const auto large = [](td::DType dtype) {
    return Tensors{td::full({1, 64}, 40, dtype), td::full({2, 64}, 40, dtype),
                   floats({1, 3}, {2, 1}, dtype)};
  };
  check_modes(attend, large(td::f16), {2});
  check_modes(derivative(attend, 2), large(td::f16), {0.5, 0.5});
  CHECK(attend(large(td::f16)).dtype() == td::f16);
  const Function unscaled = [](In x) {
    return td::scaled_dot_product_attention(x[0], x[1], x[2], {.scale = 1});
  };
  check_modes(unscaled,
              {floats({32, 1}, {1, 2}, td::bf16), floats({32, 0, 32, 2}, {2, 2}, td::bf16),
               floats({0, 1}, {2, 1}, td::bf16)},
              {0.8808}, 0x1p-8);
  const td::Autocast narrow(td::f16);
  check_modes(attend, large(td::f32), {2});
}

TEST_CASE("a mask of any dtype hides keys, and a query that sees none gives zeros") {
  const Tensor ones = td::ones({2, 1});
  const Tensor value = floats({1, 3}, {2, 1});
  const Tensor seen = td::tensor({0, 0, 0, 1}, {2, 2});
  for (const Tensor& mask : {seen, td::cast(seen, td::u8), seen != 0, td::log(seen)}) {
    const Tensors inputs{ones, ones + 0, value, mask};
    check_modes(masked_attention, inputs, {0, 3});
    check_modes(derivative(masked_attention, 0), inputs, {0, 0});
    check_modes(derivative(masked_attention, 1), inputs, {0, 0});
    check_modes(derivative(masked_attention, 2), inputs, {0, 1});
    check_modes(masked_attention, {floats({1, not_a_number}, {2, 1}), ones, value, mask},
                {0, not_a_number});
  }
  check_modes(
      [](In x) {
        return td::scaled_dot_product_attention(x[0], x[0], x[1],
                                                {.mask = x[2], .is_causal = true});
      },
      {ones, value, td::tensor({0, 1})}, {0, 3});
  check_modes(masked_attention, {ones, td::ones({0, 1}), td::ones({0, 1}), td::ones({2, 0})},
              {0, 0});
  check_refused(masked_attention, {ones, ones, value, seen * 2},
                {"attention:", "holds 2", "use 0 and 1"});
}

TEST_CASE("arithmetic takes a number in f32 beside a 16-bit tensor") {
  const Tensor small = floats({0x1p-10, 0}, {2}, td::f16);
  const double rounding = 0x1p-11;
  check_modes([](In x) { return x[0] * 1e5; }, {small}, {97.656, 0}, rounding);
  check_modes([](In x) { return td::multiply_add(x[0], 1e5, 1); }, {small}, {98.656, 1}, rounding);
  check_modes([](In x) { return td::leaky_relu(-x[0], 1e5); }, {small}, {-97.656, 0}, rounding);
  check_modes(derivative([](In x) { return x[0] * 1e5 * 0x1p-10; }), {small}, {97.656, 97.656},
              rounding);
  const Tensor large = floats({60000}, {1}, td::f16);
  check_modes([](In x) { return x[0] / 1e5; }, {large}, {0.6}, rounding);
  check_modes([](In x) { return 1e5 - x[0]; }, {large}, {40000});
  check_modes([](In x) { return x[0] * 1e-8; }, {large}, {6e-4}, rounding);
  check_modes([](In x) { return td::pow(1.0001, x[0]); }, {large}, {std::pow(1.0001F, 60000)},
              rounding);
  check_modes([](In x) { return td::leaky_relu(td::matmul(-x[0], x[0]), 1e5); },
              {floats({0.25, 0}, {2}, td::f16)}, {-6250}, 2 * rounding);
  check_modes(derivative([](In x) { return td::silu(x[0]) * 2; }), {large}, {2});
  CHECK((small * 1e5).dtype() == td::f16);
  CHECK((td::ones({}, td::bf16) * 2).dtype() == td::bf16);
}

TEST_CASE("integers divide exactly, and never trap") {
  const int64_t large = (int64_t{1} << 62) + 1;
  const Tensor a = td::tensor<int64_t>({large, -7, 7, 5, INT64_MIN});
  const Tensor b = td::tensor<int64_t>({3, 2, -2, 0, -1});
  CHECK(td::truncate_divide(a, b).to_vector<int64_t>() ==
        std::vector<int64_t>{large / 3, -3, -3, 0, INT64_MIN});
  CHECK(same(td::fmod(a, b), {2, -1, 1, 0, 0}));
  CHECK(same(td::fmod(td::full({1}, 255, td::u8), 7), {3}));
}

TEST_CASE("norms do not magnify the rounding of a mean") {
  const Function layer = [](In x) { return td::layer_norm(x[0], td::ones({x[0].size(-1)})); };
  const Function batch = [](In x) {
    return td::batch_norm_training(td::transpose(x[0]), td::ones({1}, x[0].dtype()),
                                   td::full({1}, 0.125, x[0].dtype()))
               .output -
           0.125;
  };
  for (const Function& norm : {layer, batch}) {
    check_modes(norm, {td::full({1, 768}, 12345.678)}, Values(768, 0));
    check_modes(norm, {floats({0x1p24, 0x1p24 + 2}, {1, 2})}, {-1, 1}, 1e-5);
    check_modes(norm, {floats({1e30, -1e30}, {1, 2})}, {1, -1}, 1e-6);
    const Function weighted = [&](In x) { return td::flatten(norm(x)) * floats({1, 0, 0}); };
    check_modes(derivative(weighted), {floats({0x1p24, 0x1p24 + 2, 0x1p24 + 6}, {1, 3})},
                values(derivative(weighted)({floats({0, 2, 6}, {1, 3}, td::f64)})), 1e-5);
  }
  check_modes(
      [](In x) {
        return td::batch_norm(x[0], x[1], td::zeros({1}), td::ones({1}), floats({0.1F}));
      },
      {td::full({2, 1}, 12345.678), td::full({1}, 12345.678)}, {0.1F, 0.1F});
}

TEST_CASE("only the result of a statistic is rounded") {
  for (const int64_t base : {int64_t{100'000'000}, INT64_MAX - 3})
    check_modes([](In x) { return td::var(x[0]); }, {td::arange(1, 4) + base}, {2.0 / 3}, 1e-7);
  check_modes([](In x) { return td::var(x[0]); },
              {floats({1e15, 1e15 + 1, 1e15 + 1}, {3}, td::f64)}, {2.0 / 9}, 1e-15);
  const Function mean = [](In x) { return td::mean(x[0]); };
  check_modes(mean, {td::tensor({100'000'001, -100'000'000})}, {0.5});
  check_modes(mean, {td::full({4}, INT64_MAX, td::i64)}, {0x1p63});
  check_modes(mean, {td::full({4}, 0x1p127)}, {0x1p127});
}

TEST_CASE("an unsigned number beyond i64 does not wrap round") {
  check_error([] { td::full({}, UINT64_MAX, td::i32); }, {"does not fit"});
  check_error([] { td::arange(3) + (uint64_t{1} << 63U); }, {"does not fit"});
  CHECK(td::full({}, uint64_t{INT64_MAX}, td::i64).item<int64_t>() == INT64_MAX);
  CHECK(td::full({}, UINT64_MAX, td::f64).item<double>() == 0x1p64);
}

TEST_CASE("a reduction over an empty axis gives its identity") {
  for (const td::DType dtype : {td::f32, td::f16, td::i64, td::boolean}) {
    const Tensors empty{td::zeros({2, 0}, dtype)};
    check_modes([](In x) { return td::logsumexp(x[0], 1); }, empty, {-HUGE_VAL, -HUGE_VAL});
    check_modes([](In x) { return td::sum(x[0], 1); }, empty, {0, 0});
    check_modes([](In x) { return td::any(x[0], 1); }, empty, {0, 0});
    check_modes([](In x) { return td::all(x[0]); }, empty, {1});
    check_modes([](In x) { return td::mean(x[0], 1); }, empty, {not_a_number, not_a_number});
    check_modes([](In x) { return td::var(x[0]); }, empty, {not_a_number});
  }
  const Tensors empty{td::zeros({2, 0})};
  check_modes(derivative([](In x) { return td::logsumexp(x[0], 1); }), empty, {});
  check_modes([](In x) { return td::log_softmax(x[0]); }, empty, {});
  check_modes([](In x) { return td::layer_norm(x[0], td::ones({0})); }, empty, {});
}

TEST_CASE("a reduction reads a narrow input where it lies") {
  for (const td::DType dtype : {td::boolean, td::u8, td::i32, td::bf16}) {
    const Tensor x = td::ones({1 << 10, 1 << 10}, dtype);
    INFO(to_string(dtype));
    CHECK(peak_of([&] {
            CHECK(same(td::stack({td::sum(x), td::mean(x), td::var(x), td::max(x), td::argmin(x)}),
                       {1 << 20, 1, 0, 1, 0}));
            CHECK(same(td::sum(x, 0), Values(1 << 10, 1 << 10)));
          }) < 100'000);
    CHECK(peak_of([&] { CHECK(same(td::stack({td::any(x), td::all(x)}), {1, 1})); }) < 1'200'000);
  }
}

TEST_CASE("categorical refuses what is no distribution, and ignores a constant") {
  const Function draw = [](In x) { return td::categorical(x[0]); };
  for (const Values& row : {Values{0, not_a_number, 5}, {0, HUGE_VAL}, {-HUGE_VAL, -HUGE_VAL}})
    check_refused(draw, {floats(row)}, {"categorical:", "row 0", "finite"});
  check_modes(draw, {floats({-HUGE_VAL, 0})}, {1});
  for (const double level : {-1e9, 1e30}) {
    const td::Generator generator(1);
    // Four standard errors.
    check_modes([&](In x) { return td::mean(td::categorical(x[0], generator)); },
                {td::full({10'000, 2}, level)}, {0.5}, 0.04);
  }
}

TEST_CASE("losses are accurate at extreme logits") {
  const Tensors infinite{floats({HUGE_VAL, -HUGE_VAL, HUGE_VAL, -HUGE_VAL}), floats({1, 0, 0, 1})};
  check_modes(logistic_loss, infinite, {0, 0, HUGE_VAL, HUGE_VAL});
  check_modes(derivative(logistic_loss), infinite, {0, 0, 1, -1});
  const Tensors sure{floats({30, -30}), floats({1, 0})};
  check_modes(logistic_loss, sure, {std::exp(-30), std::exp(-30)}, 1e-6);
  check_modes(derivative(logistic_loss), sure, {-std::exp(-30), std::exp(-30)}, 1e-6);
  check_modes([](In x) { return td::soft_cross_entropy(x[0], x[1], td::Reduction::none); },
              {floats({0, -HUGE_VAL, 0, -HUGE_VAL}, {2, 2}), floats({1, 0, 0.5, 0.5}, {2, 2})},
              {0, HUGE_VAL});
  const Function each_row = [](In x) { return td::cross_entropy(x[0], x[1], td::Reduction::none); };
  const Tensors certain{floats({HUGE_VAL, 0, HUGE_VAL, 0}, {2, 2}), td::tensor({0, 1})};
  check_modes(each_row, certain, {0, HUGE_VAL});
  check_modes(derivative(each_row), certain, {0, 0, 1, -1});
  check_modes(each_row,
              {floats({HUGE_VAL, HUGE_VAL, -HUGE_VAL, -HUGE_VAL, HUGE_VAL, not_a_number}, {3, 2}),
               td::tensor({0, 0, 0})},
              Values(3, not_a_number));
  check_modes([](In x) { return td::soft_cross_entropy(x[0], x[1]); },
              {floats({HUGE_VAL, 0}), floats({1, 0})}, {0});
}

TEST_CASE("losses and metrics leave padding out") {
  const Tensors padded{floats({0, 0, 0, 5}, {2, 2}), td::tensor({0, -100})};
  const Function loss = [](In x) { return td::cross_entropy(x[0], x[1]); };
  check_modes(loss, padded, {std::log(2)}, 1e-7);
  check_modes(derivative(loss), padded, {-0.5, 0.5, 0, 0}, 1e-7);
  check_modes([](In x) { return td::cross_entropy(x[0], x[1], td::Reduction::none); }, padded,
              {std::log(2), 0}, 1e-7);
  check_modes(derivative(loss), {padded[0], td::tensor({-100, -100})}, {0, 0, 0, 0});
  check_modes([](In x) { return td::accuracy(x[0], x[1]); },
              {floats({5, 0, 0, 5}, {2, 2}), padded[1]}, {1});
}

TEST_CASE("the norm of finite gradients neither overflows nor underflows") {
  for (const auto& [dtype, unit] : {std::pair{td::f32, 1e19}, {td::f32, 8e37}, {td::f64, 1e200}}) {
    check_modes([](In x) { return td::concat(td::nn::clip_grad_norm(x, 1)); },
                {floats({3 * unit}, {1}, dtype), floats({4 * unit}, {1}, dtype)}, {0.6, 0.8}, 1e-6);
  }
  check_modes([](In x) { return td::nn::grad_norm(x); }, {floats({3e-30, 4e-30})}, {5e-30}, 1e-6);
}

TEST_CASE("a scale after a product overflows in a graph only where it does in eager") {
  const auto check = [](td::DType dtype, double input, double weight, double scale,
                        const Values& expected) {
    const Variable w{floats({weight, -weight, -weight / 2, weight / 2}, {2, 2}, dtype)};
    const Variable by{td::ones({2}, dtype)};
    const Function scaled = [&](In x) {
      return td::multiply_add(td::matmul(x[0], w), by, td::ones({2}, dtype));
    };
    const Tensors x{td::full({1, 2}, input, dtype)};
    const auto traced = td::trace(scaled);
    traced(x);
    by.assign(td::full({2}, scale, dtype));
    CHECK(same(traced(x), expected));
    check_modes(scaled, x, expected);
  };
  check(td::f16, 0x1p-12, 512, 512, {33, -31});
  check(td::f32, 0x1p-126, 0x1p70, 0x1p70, {8193, -8191});
  check(td::f32, 1, 1, HUGE_VAL, {HUGE_VAL, -HUGE_VAL});
}

TEST_CASE("a residual follows a batch norm in the epilogue of a long sum") {
  const td::nn::BatchNorm norm(16);
  for (const auto& [name, variable] : norm.state()) variable.assign(td::rand({16}) + 0.5);
  norm.eval();
  for (const auto& [side, groups] : {std::pair{1, 1}, {3, 1}, {3, 2}}) {
    const td::nn::Conv2d conv(416, 16, side, {.padding = side / 2, .groups = groups});
    // The pools put the residual and the result in the arena, where one may overwrite the other.
    const Function block = [&](In x) {
      return td::max_pool2d(td::relu(norm(conv(x[0])) + td::max_pool2d(x[1], 1)), 1);
    };
    const Tensors inputs{td::randn({1, 416, 9, 9}),
                         td::transpose(td::randn({1, 9, 9, 16}), {0, 3, 1, 2})};
    td::Graph graph;
    CHECK(relative_error(td::trace(block, keeping(graph))(inputs), block(inputs)) <= 1e-6);
    CHECK(kernels_in(graph).ends_with("conv2d max_pool2d"));
  }
}

TEST_CASE("a matmul's scratch does not grow with its operands") {
  td::set_num_threads(2);
  // Small whole numbers, so that no sum rounds.
  const auto entries = [](const Shape& shape) {
    return td::cast(td::randint(-2, 3, shape), td::f32);
  };
  for (const Shape& shape : {Shape{300'001, 2}, {40'001, 70}, {3, 100'001, 3}, {150'001, 2, 3}}) {
    const Tensor x = entries(shape);
    const Tensor rows = td::swapaxes(td::slice(x, -1, 0, 2), -1, -2);
    const Tensor expected = td::sum(td::expand_dims(rows, -1) * td::expand_dims(x, -3), -2);
    INFO(shape);
    CHECK(peak_of([&] { CHECK(td::all(td::matmul(rows, x) == expected).item<bool>()); }) <
          (2 << 20) + (2 * expected.spec().bytes()));
  }
  const Tensor weight = entries({2, 300'001});
  const Tensors inputs{entries({3, 2, 300'001}), entries({2}), entries({3, 2, 2})};
  check_modes([&](In x) { return -td::relu(td::linear(x[0], weight, x[1]) + td::abs(x[2])); },
              inputs,
              values(-td::relu(td::sum(td::expand_dims(inputs[0], 2) * weight, -1) + inputs[1] +
                               td::abs(inputs[2]))));
}

TEST_CASE("a long 16-bit matmul widens a piece at a time") {
  td::set_num_threads(2);
  const auto entries = [](const Shape& shape) {
    return td::cast(td::randint(-1, 2, shape), td::f16);
  };
  const auto wide = [](const Tensor& x) { return td::cast(x, td::f32); };
  const auto check = [](const Function& function, In inputs, const Tensor& exact) {
    const Tensor expected = td::cast(exact, td::f16);
    Tensor found;
    CHECK(peak_of([&] { found = function(inputs); }) < (8 << 20) + (2 * expected.spec().bytes()));
    CHECK(td::all(found == expected).item<bool>());
    CHECK(td::all(td::trace(function)(inputs) == expected).item<bool>());
  };
  const Tensor x = entries({1'000'003, 4});
  const Tensor sums = td::matmul(td::transpose(wide(x)), wide(x));
  const Tensor small = x * 0x1p-3;
  check([](In in) { return td::matmul(td::transpose(in[0]), in[0]); }, {small}, sums * 0x1p-6);
  const Tensors inputs{x, entries({2, 4}), entries({2}), entries({1'000'003, 2})};
  const Tensor rows = td::linear(wide(x), wide(inputs[1]), wide(inputs[2]));
  check([](In in) { return td::linear(in[0], in[1], in[2]); }, inputs, rows);
  const auto block =
      td::trace([](In in) { return td::relu(td::linear(in[0], in[1], in[2]) + in[3]); });
  CHECK(td::all(block(inputs) == td::relu(rows + inputs[3])).item<bool>());
}
