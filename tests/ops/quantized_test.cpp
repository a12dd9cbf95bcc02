#include <cmath>

#include "tandem/tests/support/checks.h"

namespace {

constexpr std::array formats{td::q8, td::q4};

// Each block of 32 along a row, as multiples of 1/127 of its largest magnitude.
Values rounded_in_blocks(const Tensor& x) {
  const std::vector<float> all = x.to_vector<float>();
  const int64_t columns = x.size(-1);
  Values rounded;
  for (int64_t first = 0; first < std::ssize(all);) {
    const int64_t end = first + std::min<int64_t>(32, columns - (first % columns));
    float most = 0;
    for (int64_t i = first; i < end; ++i) most = std::max(most, std::abs(all[i]));
    for (; first < end; ++first)
      rounded.push_back(most == 0 ? 0 : std::rint(all[first] / most * 127) * (most / 127.));
  }
  return rounded;
}

Values expected_product(const Tensor& x, const td::QuantizedMatrix& weight) {
  const Values a = rounded_in_blocks(x);
  const Values b = values(td::dequantize(weight));
  Values product(x.size(0) * weight.rows);
  for (int64_t i = 0; i < std::ssize(product); ++i) {
    const double* row = a.data() + (i / weight.rows * weight.columns);
    const double* other = b.data() + (i % weight.rows * weight.columns);
    for (int64_t k = 0; k < weight.columns; ++k) product[i] += row[k] * other[k];
  }
  return product;
}

// The root mean square error if each block's extreme has the code -8.
double plain_q4_error(const Tensor& matrix) {
  const Values all = values(matrix);
  const int64_t columns = matrix.size(1);
  double squares = 0;
  for (int64_t first = 0; first < std::ssize(all);) {
    const int64_t end = first + std::min<int64_t>(32, columns - (first % columns));
    const double extreme = *std::ranges::max_element(all.begin() + first, all.begin() + end, {},
                                                     [](double x) { return std::abs(x); });
    const double step = td::BFloat16(static_cast<float>(extreme / -8));
    for (; first < end; ++first)
      squares += std::pow((std::min(std::rint(all[first] / step), 7.) * step) - all[first], 2);
  }
  return std::sqrt(squares / static_cast<double>(all.size()));
}

double rms(const Tensor& x) { return std::sqrt(td::mean(td::square(x)).item<double>()); }

}  // namespace

TEST_CASE("a quantised matrix is within a step of its values, at any size, scale and layout") {
  for (const Shape& shape : {Shape{1, 1}, Shape{17, 33}, Shape{48, 256}}) {
    for (const double scale : {0x1p-70, 1., 0x1p70}) {
      const Tensor matrix = td::transpose(td::randn({shape[1], shape[0]}));
      const auto error = [&](td::Quantization format) {
        return (td::dequantize(td::quantize(matrix * scale, format)) / scale) - matrix;
      };
      const auto largest = td::max(td::abs(matrix)).item<double>();
      CHECK(td::max(td::abs(error(td::q8))).item<double>() <= largest / 250);
      CHECK(rms(error(td::q4)) == doctest::Approx(plain_q4_error(matrix)));
    }
  }
  const td::QuantizedMatrix packed = td::quantize(td::zeros({64, 128}, td::bf16), td::q4);
  CHECK(packed.codes.spec().bytes() + packed.scales.spec().bytes() == 64 * 128 * 9 / 16);
  CHECK(same(td::dequantize(packed), Values(size_t{64} * 128)));
}

TEST_CASE("a quantised product is that of the rounded operands, at any size") {
  td::set_num_threads(2);
  const std::vector<std::array<int64_t, 3>> sizes{
      {1, 1, 1},  {1, 200, 70}, {2, 16, 32},  {3, 65, 31}, {5, 90, 100}, {1, 1000, 600},
      {0, 5, 40}, {3, 0, 40},   {41, 70, 90}, {4, 9, 0},   {37, 3, 8000}};
  for (const td::Quantization format : formats) {
    for (const auto& size : sizes) {
      INFO(to_string(format), " ", size[0], "x", size[1], "x", size[2]);
      const td::QuantizedMatrix weight = td::quantize(td::randn({size[1], size[2]}), format);
      const Tensor x = td::randn({size[0], size[2]});
      const Tensor product = td::linear(x, weight);
      CHECK(product.shape() == Shape{size[0], size[1]});
      CHECK(relative_error(values(product), expected_product(x, weight)) <= 2e-6);
    }
  }
}

TEST_CASE("the largest codes do not saturate a sum") {
  const Tensor pairs = td::tensor(Values{1, 1, -1, -1}, {1, 4});
  const Tensor alternating = td::cast(td::concat(Tensors(16, pairs), 1), td::f32);
  const Tensor x = td::concat({alternating, -alternating, td::ones({1, 64}), -td::ones({1, 64})});
  for (const td::Quantization format : formats) {
    for (const int code : {-128, -1, 0, 127}) {
      td::QuantizedMatrix weight = td::quantize(td::ones({16, 64}), format);
      weight.codes = td::cast(td::full(weight.codes.shape(), code, td::i32), weight.codes.dtype());
      CHECK(relative_error(values(td::linear(x, weight)), expected_product(x, weight)) <= 1e-6);
    }
  }
}

TEST_CASE("what is not finite makes NaN of its own row or column of a quantised product") {
  for (const td::Quantization format : formats) {
    for (const double bad : {HUGE_VAL, double{not_a_number}}) {
      const Tensor faulty = td::cast(td::tensor(Values{1, bad, 0, 0}, {2, 2}), td::f32);
      const Tensor zeros = td::zeros({1, 2});
      CHECK(same(td::linear(faulty, td::quantize(zeros, format)), {not_a_number, 0}));
      CHECK(same(td::linear(zeros, td::quantize(faulty, format)), {not_a_number, 0}));
    }
  }
}

TEST_CASE("quantised ops give the same bits in every mode, and a gradient to their input") {
  for (const td::Quantization format : formats) {
    const td::QuantizedMatrix weight = td::quantize(td::randn({20, 40}), format);
    const Tensor exact = td::dequantize(weight);
    const Tensor bias = td::randn({20});
    const Tensor ids = td::tensor(std::vector{19, 0, 3, 3}, {2, 2});
    const auto run = [&](const Tensor& rows) {
      td::Tape tape;
      const Tensor x = td::embedding(rows, weight);
      tape.watch(x);
      const Tensor y = td::linear(x, weight, bias);
      return Tensors{x, y, tape.gradient(td::sum(y), x)};
    };
    const Tensors eager = run(ids);
    CHECK(relative_error(eager[0], td::embedding(ids, exact)) == 0);
    CHECK(relative_error(eager[1], td::linear(eager[0], exact, bias)) <= 0.01);
    CHECK(relative_error(eager[2], td::matmul(td::ones({2, 2, 20}), exact)) <= 1e-6);
    for (const td::Mode mode : modes)
      CHECK(relative_error(td::trace(run, mode)(ids)[1], eager[1]) == 0);
    CHECK(td::linear(td::cast(eager[0], td::bf16), weight).dtype() == td::bf16);
  }
}

TEST_CASE("a bad use of a quantised matrix is named") {
  const td::QuantizedMatrix weight = td::quantize(td::ones({4, 8}), td::q8);
  check_error([] { td::quantize(td::ones({4}), td::q8); }, {"quantize", "pass a matrix"});
  check_error([&] { td::linear(td::ones({2, 7}), weight); }, {"linear", "quantised [4,8]"});
  check_error([&] { td::linear(td::ones({8}), weight, td::ones({5})); }, {"bias", "4 outputs"});
  check_error([&] { values(td::embedding(td::tensor({4}), weight)); }, {"embedding", "4"});
  check_error([&] { td::dequantize({weight.codes, weight.scales, 40, 8}); }, {"td::quantize"});
}
