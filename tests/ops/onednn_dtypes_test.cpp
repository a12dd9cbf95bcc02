// oneDNN's products against our own, in each dtype. The operands are small whole numbers, so every
// sum is exact in f32, in any order, and the two must agree exactly. The 16-bit cases reach oneDNN
// only on a CPU with instructions for them; f32 runs the same code on any.
#include "tandem/tests/support/checks.h"

namespace {

using Product = std::function<Tensor(const Tensor& x, const Tensor& weight, const Tensor& bias)>;
using td::KernelLibrary;

struct Case {
  const char* name;
  Shape input, weight;
  int64_t channels;
  Product product;
};

Case convolution(const char* name, const Shape& input, const Shape& weight,
                 const td::ConvOptions& options) {
  return {name, input, weight, weight[0], [=](const Tensor& x, const Tensor& w, const Tensor& b) {
            return td::conv2d(x, w, b, options);
          }};
}

std::vector<Case> cases() {
  const Product linear = [](auto&... operands) { return td::linear(operands...); };
  const Product matmul = [](const Tensor& a, const Tensor& b, auto&) { return td::matmul(a, b); };
  return {
      {"many rows", {3, 67, 45}, {35, 45}, 35, linear},
      {"many weights", {5, 256}, {256, 256}, 256, linear},
      {"one row", {1, 601}, {450, 601}, 450, linear},
      {"a batch", {2, 1, 65, 64}, {2, 64, 70}, 70, matmul},
      convolution("3x3", {1, 16, 13, 11}, {32, 16, 3, 3}, {.padding = 1}),
      convolution("a small image", {1, 64, 4, 4}, {80, 64, 3, 3}, {.padding = 1}),
      convolution("a stem", {2, 3, 22, 20}, {16, 3, 7, 7}, {.stride = 2, .padding = 3}),
      convolution("1x1", {3, 33, 9, 7}, {48, 33, 1, 1}, {}),
      convolution("strided 1x1", {2, 64, 11, 8}, {96, 64, 1, 1}, {.stride = 2}),
      convolution("groups", {2, 32, 9, 9}, {32, 16, 3, 3}, {.dilation = 2, .groups = 2}),
      convolution("depthwise", {2, 48, 19, 18}, {48, 1, 3, 3}, {.padding = 1, .groups = 48}),
  };
}

Tensor whole_numbers(const Shape& shape, int largest, td::DType dtype) {
  return td::cast(td::floor(td::rand(shape) * ((2 * largest) + 1)) - largest, dtype);
}

// The product, an epilogue of it, and the gradients.
Tensors results_of(const Case& own, const Tensors& in) {
  td::Tape tape;
  tape.watch(in[0]);
  tape.watch(in[1]);
  const Tensor y = own.product(in[0], in[1], in[2]);
  Tensors results = tape.gradient(td::sum(y * in[3]), {in[0], in[1]});
  const td::NoGrad no_grad;
  const Tensor plain = own.product(in[0], in[1], {});
  results.insert(results.end(), {y, td::relu((plain * 2) + in[3])});
  return results;
}

struct Restore {
  ~Restore() {
    td::set_kernel_library(KernelLibrary::automatic);
    td::set_winograd(true);
    td::set_num_threads(0);
  }
};

// With numbers up to 1, even 16 bits hold each result, so a graph's fewer roundings change none.
void check_products(td::DType dtype, td::DType weight_dtype, td::Mode mode, int threads) {
  if (!td::has_onednn()) return;
  const Restore restore;
  td::set_winograd(false);
  td::set_num_threads(threads);
  const td::Autocast autocast(dtype);
  const int largest = mode == td::Mode::graph ? 1 : 5;
  for (const Case& own : cases()) {
    INFO(std::string(own.name), " in ", to_string(dtype), " on ", threads, " threads");
    td::set_kernel_library(KernelLibrary::builtin);
    Tensors in{whole_numbers(own.input, largest, dtype),
               whole_numbers(own.weight, largest, weight_dtype),
               whole_numbers({own.channels}, largest, dtype)};
    const Tensor like = own.product(in[0], in[1], in[2]);
    in.push_back(td::zeros_like(like) + whole_numbers(like.shape(), largest, dtype));
    const Tensors expected = results_of(own, in);
    td::set_kernel_library(dtype == td::f32 ? KernelLibrary::onednn : KernelLibrary::automatic);
    const Tensors found = td::trace([&](const Tensors& x) { return results_of(own, x); }, mode)(in);
    for (size_t i = 0; i < found.size(); ++i) {
      CHECK(found[i].dtype() == expected[i].dtype());
      CHECK_MESSAGE(td::all(found[i] == expected[i]).item<bool>(), "result ", i);
    }
  }
}

}  // namespace

TEST_CASE("oneDNN's f32 products are exact, however they are cut") {
  for (const int threads : {1, 2, 5}) {
    for (const td::Mode mode : modes) check_products(td::f32, td::f32, mode, threads);
  }
}

TEST_CASE("bf16 products round once, with f32 weights") {
  check_products(td::bf16, td::f32, td::Mode::eager, 2);
}

TEST_CASE("bf16 products keep their epilogues") {
  check_products(td::bf16, td::bf16, td::Mode::graph, 3);
}

TEST_CASE("f16 products round once, with bf16 weights") {
  check_products(td::f16, td::bf16, td::Mode::replay, 1);
}

TEST_CASE("a NaN reaches only the bf16 results that read it, and passes a fused relu") {
  for (const Case& own : cases()) {
    INFO(std::string(own.name));
    const Restore restore;
    const Tensor clean = whole_numbers(own.input, 1, td::bf16);
    const Tensor is_spoilt = td::rand(own.input) < 3.0 / static_cast<double>(clean.numel());
    const Tensor x = td::where(is_spoilt, not_a_number, clean);
    const Tensor weight = whole_numbers(own.weight, 1, td::bf16);
    const auto call = [&](const Tensor& input) { return td::relu(own.product(input, weight, {})); };
    const Tensor found = td::trace(call)(x);
    td::set_kernel_library(KernelLibrary::builtin);
    CHECK(td::all(td::isnan(found) == td::isnan(call(x))).item<bool>());
  }
}

TEST_CASE("16 bits are emulated wherever oneDNN may not run them") {
  const Restore restore;
  td::set_kernel_library(KernelLibrary::builtin);
  CHECK(td::is_emulated(td::bf16));
  CHECK(td::is_emulated(td::f16));
  CHECK_FALSE(td::is_emulated(td::f32));
}
