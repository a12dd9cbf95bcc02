// Attention that is written out in simpler ops, against those ops in eager mode.
#include "tandem/tests/graph/checked_graph.h"

namespace {

using T = const Tensor&;
using Scoring = std::function<Tensor(T)>;

constexpr float lowest = std::numeric_limits<float>::lowest();

// As a model splits them from its rows.
Tensor heads(int64_t count, int64_t tokens, int64_t width = 24, td::DType dtype = td::f32) {
  return td::swapaxes(td::randn({2, tokens, count, width}, dtype), 1, 2);
}

Tensor scores_of(T q, T k) { return td::matmul(q, td::swapaxes(k, -1, -2)); }
Tensor joined(T y) { return td::flatten(td::swapaxes(y, 1, 2), 2); }
Tensor without_nan(T weights) { return td::where(td::isnan(weights), 0, weights); }

// `x`, with `value` all through one row of each matrix.
Tensor with_row(T x, int64_t row, float value) {
  return td::where(td::expand_dims(td::arange(x.size(-2)), 1) == row, value, x);
}

// Scores of about 10 are rounded in another order, and the softmax magnifies that.
std::string compiled(const auto&... call) { return kernels_within(1e-5, call...); }

std::string attended(T q, T k, T v, const Scoring& score, const Scoring& guard = std::identity()) {
  const auto function = [&](T query, T key, T value) {
    return joined(td::matmul(guard(td::softmax(score(scores_of(query, key)))), value));
  };
  return compiled(function, q, k, v);
}

}  // namespace

TEST_CASE("written attention is one kernel, with its scales and masks in any order") {
  for (const td::DType dtype : {td::f32, td::f64}) {
    // A few rows, a panel and a few more, and several blocks of keys.
    for (const auto& [queries, keys] : {std::pair{3, 130}, {33, 33}, {45, 200}}) {
      const Tensor q = heads(3, queries, 24, dtype);
      const Tensor k = heads(3, keys, 24, dtype);
      const Tensor v = heads(3, keys, 32, dtype);
      const Tensor bias = td::randn({3, queries, keys}, dtype);
      const Tensor across = td::transpose(td::randn({keys, queries, 3}, dtype));
      const Tensor padding = td::randn({2, 1, 1, keys}, dtype);
      const Tensor seen = td::rand({queries, keys}) < 0.7;
      for (const Scoring& score : std::vector<Scoring>{
               [](T s) { return s; },
               [](T s) { return s / 5; },
               [&](T s) { return 0.2 * s + bias; },
               [&](T s) { return (padding + s - across) * -0.3; },
               [&](T s) { return td::where(seen, s / 4, -1e9) + padding; },
               [&](T s) { return td::where(seen, bias, s + padding) * 0.5; },
               [&](T s) { return td::where(padding > -1, td::where(seen, s, -inf), -3); },
               [&](T s) {
                 return td::reshape(td::reshape(s, {6, queries, keys}) * 0.2, s.shape()) + bias;
               },
           }) {
        CHECK(attended(q, k, v, score) == "attention");
        CHECK(attended(q, k, v, score, without_nan) == "attention");
      }
      const Tensor by_head = td::rand({3, 1, 1}, dtype);
      CHECK(attended(q, k, v, [&](T s) { return (s + bias) * by_head; }) == "attention");
      CHECK(attended(q, k, v, [&](T s) { return s * 0 + bias; }) == "attention");
    }
  }
}

TEST_CASE("written attention keeps its NaNs, and its rows that are masked whole") {
  for (const int64_t queries : {4, 34}) {
    const Tensor q = heads(3, queries);
    const Tensor k = heads(3, 110);
    const Tensor v = heads(3, 110);
    const Tensor is_seen = td::arange(110) != 100;
    const Tensor hiding = td::broadcast_to(td::where(is_seen, 0.f, -inf), {queries, 110});
    for (const int64_t row : {int64_t{1}, queries - 1}) {
      for (const Scoring& guard : {Scoring(std::identity()), Scoring(without_nan)}) {
        for (const float odd : {-inf, inf, not_a_number, lowest}) {
          INFO(queries, " ", row, " ", odd);
          const Tensor mask = with_row(hiding, row, odd);
          const Scoring added = [&](T s) { return s + mask; };
          const Scoring chosen = [&](T s) { return td::where(mask == 0, s, mask); };
          for (const Scoring& score : {added, chosen}) {
            CHECK(attended(q, k, v, score, guard) == "attention");
            attended(q, with_row(k, 100, not_a_number), v, score, guard);
            attended(q, k, with_row(v, 100, inf), score, guard);
          }
        }
      }
    }
  }
}

TEST_CASE("keys under a low mask are left out only where that changes nothing") {
  const Tensor q = heads(2, 120);
  const Tensor k = heads(2, 120);
  const Tensor v = heads(2, 120);
  const Tensor places = td::arange(120);
  const Tensor causal = places <= td::expand_dims(places, 1);
  for (const Tensor& is_seen : {causal, td::logical_and(causal, places >= 100), places < 70}) {
    for (const float low : {-inf, lowest}) {
      const Tensor mask = td::where(is_seen, 0.f, low);
      const Scoring score = [&](T s) { return s / 5 + mask; };
      attended(q, k, v, score);
      attended(q, k, v, score, without_nan);
      for (const float odd : {inf, not_a_number}) {
        attended(q, with_row(k, 90, odd), v, score);
        attended(q, k, with_row(v, 119, odd), score);
        attended(with_row(q, 3, odd), k, v, score);
      }
    }
  }
  // This key's scores outweigh the mask.
  const Tensor mask = td::where(places < 70, 0.f, -1e4f);
  attended(td::abs(q), with_row(k, 90, 1e4), v, [&](T s) { return s + mask; });
  attended(q, k, v, [&](T s) { return s / 5 + mask; });
}

TEST_CASE("written attention needs no pass to scale its operands or to repeat its heads") {
  const Variable factor{td::tensor({0.4f})};
  for (const int64_t queries : {2, 40}) {
    const auto repeated = [](T x) {
      return td::reshape(td::broadcast_to(td::expand_dims(x, 2), {2, 2, 3, 70, 24}),
                         {2, 6, 70, 24});
    };
    const Tensor bias = td::randn({6, queries, 70});
    const auto kernels = [&](const Scoring& scaled) {
      const auto function = [&](T q, T k, T v) {
        const Tensor scores = td::matmul(scaled(q), scaled(td::swapaxes(repeated(k), 2, 3)));
        return joined(td::matmul(td::softmax(scores + bias), repeated(v)));
      };
      return compiled(function, heads(6, queries), heads(2, 70), heads(2, 70));
    };
    CHECK(kernels([](T x) { return x * 0.4; }) == "attention");
    CHECK(kernels([&](T x) { return x * factor; }) == "attention");
    factor.assign(factor * 1.1);
  }
  const auto plain = [](T q, T k, T v) { return td::matmul(td::softmax(td::matmul(q, k)), v); };
  CHECK(compiled(plain, td::randn({50, 20}), td::randn({20, 60}), td::randn({60, 7})) ==
        "copy attention");
  CHECK(compiled(plain, heads(3, 40), td::transpose(td::randn({60, 24})), td::randn({3, 60, 7})) ==
        "attention copy");
}

TEST_CASE("attention stays in parts if one of them is read, or is of another kind") {
  const Tensor x = heads(3, 40);
  const auto is_fused = [&](const Scoring& score, const Scoring& guard = std::identity()) {
    return attended(x, x, x, score, guard).find("attention") != std::string::npos;
  };
  const Tensor by_key = td::rand({40});
  CHECK_FALSE(is_fused([](T s) { return td::tanh(s); }));
  CHECK_FALSE(is_fused([&](T s) { return s * by_key; }));
  CHECK_FALSE(is_fused([&](T s) { return by_key - s; }));
  CHECK_FALSE(is_fused([](T s) { return s - td::mean(s); }));
  CHECK_FALSE(is_fused([](T s) { return td::swapaxes(s, 2, 3); }));
  CHECK_FALSE(is_fused(std::identity(), [](T p) { return p / td::max(p); }));
  CHECK_FALSE(is_fused(std::identity(), [](T p) { return td::where(td::isnan(p), 1, p); }));

  td::Graph graph;
  td::TraceOptions options = keeping(graph);
  options.fuse_attention = false;
  td::trace([](T q) { return td::matmul(td::softmax(scores_of(q, q)), q); }, options)(x);
  CHECK(kernels_in(graph) == "matmul softmax matmul");

  const auto slope = td::grad(
      [](T q) { return td::sum(td::square(td::matmul(td::softmax(scores_of(q, q) / 24), q))); });
  CHECK(compiled([&](T q) { return slope(q); }, x).find("attention") == std::string::npos);
}

TEST_CASE("a graph that quantises keeps eager's rounding") {
  const auto codes = [](T x) {
    return td::cast(40 * td::matmul(td::softmax(scores_of(x, x) / 5), x), td::i8);
  };
  CHECK(compiled(codes, heads(3, 200, 24, td::f32)).find("attention") == std::string::npos);
  const auto in_a_branch = [](T x) {
    const Tensor y = 40 * td::matmul(td::softmax(scores_of(x, x) / 5), x);
    return td::cond(
        td::sum(x) > 0, [&] { return td::cast(y, td::i8); }, [&] { return td::cast(-y, td::i8); });
  };
  CHECK(compiled(in_a_branch, heads(3, 200, 24, td::f32)).find("attention") == std::string::npos);
  const Tensor weight = td::randn({16, 24, 1, 1});
  const auto pooled = [&](T x) { return td::avg_pool2d(td::conv2d(x, weight), 2); };
  const auto pooled_codes = [&](T x) { return td::cast(pooled(x), td::i8); };
  const Tensor image = td::randn({2, 24, 40, 40});
  CHECK(compiled(pooled, image).ends_with("avg_pool2d conv2d"));
  CHECK(compiled(pooled_codes, image).find("conv2d avg_pool2d") != std::string::npos);
  const auto floats = [](T x) { return 40 * td::matmul(td::softmax(scores_of(x, x) / 5), x); };
  CHECK(compiled(floats, heads(3, 200, 24, td::f32)).find("attention") != std::string::npos);
}
