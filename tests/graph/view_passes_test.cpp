// The rewrites that look through reshapes, transposes and copies.
#include "tandem/tests/graph/checked_graph.h"

namespace {

using T = const Tensor&;

std::string compiled(const auto&... call) { return kernels_within(1e-6, call...); }

}  // namespace

TEST_CASE("an epilogue reaches through reshapes and transposes, if strides can follow them") {
  const td::nn::Linear dense(20, 24);
  const Tensor rows = td::randn({30, 20});
  const auto as_image = [](T y) {
    return td::transpose(td::reshape(y, {1, 5, 6, 24}), {0, 3, 1, 2});
  };
  const auto kernels = [&](const Tensor& other) {
    return compiled([&](T x, T y) { return td::gelu(as_image(dense(x))) * y; }, rows, other);
  };
  CHECK(kernels(td::randn({})) == "matmul");
  CHECK(kernels(td::randn({1, 1, 1, 1})) == "matmul");
  CHECK(kernels(td::randn({24, 1, 1})) == "matmul");
  CHECK(kernels(td::randn({5, 6})) == "matmul");
  CHECK(kernels(td::randn({1, 24, 5, 6})) == "matmul");
  CHECK(kernels(as_image(td::randn({30, 24}))) == "matmul");
  CHECK(kernels(td::randn({5, 1})) == "matmul multiply");
  CHECK(kernels(td::transpose(td::randn({6, 5}))) == "matmul multiply");

  const auto in_turns = [&](T x, T scale, T skip) {
    const Tensor image = as_image(td::relu(dense(x))) * scale;
    return td::swapaxes(td::flatten(image, 2), 1, 2) + skip;
  };
  CHECK(compiled(in_turns, rows, td::randn({24, 1, 1}), td::randn({1, 30, 24})) == "matmul");

  const Tensor weight = td::randn({24, 24, 3, 3});
  const auto tokens = [&](T x, T skip) {
    return td::swapaxes(td::flatten(td::conv2d(x, weight, {}, {.padding = 1}), 2), 1, 2) + skip;
  };
  CHECK(compiled(tokens, as_image(td::randn({30, 24})), td::randn({30, 24})) == "conv2d");

  CHECK(compiled([&](T x) { return td::exp(td::slice(dense(x), 0, 0, 29)); }, rows) ==
        "matmul exp");
  const auto read_twice = [&](T x) {
    const Tensor y = dense(x);
    return td::exp(as_image(y)) * td::sum(y);
  };
  CHECK(compiled(read_twice, rows) == "matmul sum fused");
}

TEST_CASE("a batch of short matrices with one weight gives the bits of one product") {
  const Tensor weight = td::randn({70, 80});
  const Tensor x = td::randn({12, 70});
  const Values whole = values(td::matmul(x, weight));
  for (const Shape& shape : {Shape{12, 1, 70}, {3, 4, 70}, {2, 1, 3, 2, 70}})
    CHECK(values(td::matmul(td::reshape(x, shape), weight)) == whole);
  const Tensor uneven = td::with_memory_order(td::reshape(x, {6, 2, 70}), {1, 0, 2});
  CHECK(values(td::matmul(uneven, weight)) == whole);

  // Only the inner axis of the batch shares its weight.
  const Tensor both = td::stack({weight, weight * 2});
  const Tensor halves = td::matmul(td::reshape(x, {2, 3, 2, 70}), td::expand_dims(both, 1));
  CHECK(values(halves / td::reshape(td::tensor({1.f, 2.f}), {2, 1, 1, 1})) == whole);
}

TEST_CASE("only the rows that a slice reads are computed") {
  const td::nn::Linear dense(32, 32);
  const Tensor weight = td::rand({32});
  const auto block = [&](T x) {
    const Tensor heads = td::swapaxes(td::reshape(dense(x), {x.size(0), 140, 2, 16}), 1, 2);
    const Tensor seen = td::attention(heads, heads, heads, {.mask = td::eye(140, 140)});
    const Tensor y = x + dense(td::flatten(td::swapaxes(seen, 1, 2), 2));
    return td::softmax(td::layer_norm(y + td::gelu(dense(y)), weight, weight));
  };
  // How many rows the last product has.
  const auto rows_for = [&](const std::function<Tensor(T)>& use, int64_t batch = 3) {
    const auto function = [&](T x) { return use(block(x)); };
    const Tensor x = td::randn({batch, 140, 32});
    td::Graph graph;
    const Tensor result = td::trace(function, keeping(graph))(x);
    CHECK(result.spec() == function(x).spec());
    CHECK(relative_error(result, function(x)) <= 1e-5);  // Fewer rows take other kernels.
    int64_t rows = 0;
    for (const td::Node& node : graph.nodes) {
      if (node.op == &td::ops::matmul) rows = graph.values[node.outputs[0]].numel() / 32;
    }
    return rows;
  };
  const auto token = [](T y, int64_t at) { return td::squeeze(td::slice(y, 1, at, at + 1), 1); };
  CHECK(rows_for([&](T y) { return token(y, 0); }, 1) == 1);
  CHECK(rows_for([&](T y) { return td::tanh(td::transpose(token(y, 139))); }) == 3);
  CHECK(rows_for([&](T y) { return token(y, 5) * token(y, 8); }) == 12);
  CHECK(rows_for([](T y) { return td::sum(td::slice(y, 1, 10, 20, 3), 2); }) == 30);
  CHECK(rows_for([](T y) { return y[1]; }) == 140);
  CHECK(rows_for([&](T y) { return td::slice(td::slice(y, 1, 0, 70), 1, 3, 5) + 1; }) == 210);

  CHECK(rows_for([&](T y) { return token(y, 0); }) == 420);  // The result has gaps.
  CHECK(rows_for([&](T y) { return token(y, 0) + token(y, 139); }) == 420);
  CHECK(rows_for([&](T y) { return token(y, 0) + td::mean(y); }) == 420);
  CHECK(rows_for([&](T y) { return token(y - td::mean(y, 1, true), 0) + 1; }) == 420);
  CHECK(rows_for([&](T y) { return token(td::cumsum(y, 1), 9) + 1; }) == 420);
  CHECK(rows_for([&](T y) { return token(td::softmax(y, 1), 9) + 1; }) == 420);
  CHECK(rows_for([](T y) { return td::slice(y, 2, 0, 4) + 1; }) == 420);
  CHECK(rows_for([](T y) { return td::reshape(y, {140, 3, 32})[0]; }) == 420);
}
