#include "tandem/tests/support/checks.h"

namespace {

using td::nn::KeyValueCache;

// One position of each row, from [batch,heads,positions,width].
Tensor at_positions(const Tensor& x, const Tensor& positions) {
  return td::gather(x, td::reshape(positions, {x.size(0), 1, 1, 1}), 2);
}

}  // namespace

TEST_CASE("a ragged batch decodes through a cache as its whole sequences attend") {
  const Tensor query = td::randn({3, 4, 12, 16});
  const Tensor key = td::randn({3, 2, 12, 16});
  const Tensor value = td::randn({3, 2, 12, 16});
  for (const td::DType dtype : {td::f32, td::bf16, td::f16}) {
    const Tensor whole =
        td::attention(query, td::cast(key, dtype), td::cast(value, dtype), {.is_causal = true});
    Tensor eager;
    for (const td::Mode mode : modes) {
      const KeyValueCache cache = KeyValueCache::of(3, 2, 40, 16, dtype);
      for (const Variable& stored : {cache.keys, cache.values})
        stored.assign(td::full(stored.shape(), not_a_number, dtype));
      const auto prompt = [](const Tensor& x) { return td::slice(x, 2, 0, 7); };
      const Tensor first = cache.attend(prompt(query), prompt(key), prompt(value), td::tensor(0));
      CHECK(first.dtype() == td::f32);
      CHECK(relative_error(first, prompt(whole)) <= 1e-6);
      const auto decode = td::trace(
          [&](const Tensor& at) {
            return cache.attend(at_positions(query, at), at_positions(key, at),
                                at_positions(value, at), at);
          },
          mode);
      Tensors steps;
      for (int step = 0; step < 5; ++step) {
        const Tensor at = td::tensor({7, 1, 4}) + step;
        steps.push_back(decode(at));
        CHECK(relative_error(steps.back(), at_positions(whole, at)) <= 1e-6);
      }
      if (!eager.defined()) eager = td::stack(steps);
      CHECK(relative_error(td::stack(steps), eager) == 0);
      CHECK(decode.stats().traces == (is_traced(mode) ? 1 : 0));
    }
  }
}

TEST_CASE("a cache is written in place, and not at all by a bad call") {
  for (const td::Mode mode : {td::Mode::eager, td::Mode::graph}) {
    const KeyValueCache cache = KeyValueCache::of(2, 1, 8, 4);
    const auto decode = td::trace(
        [&](const Tensor& x, const Tensor& at) {
          return cache.attend(cache.attend(x, x, x, at), x, x, at + 1);
        },
        mode);
    const Tensor x = td::ones({2, 1, 1, 4});
    const void* memory = cache.keys.value().data();
    for (int step = 0; step < 3; ++step) {
      decode(x, td::tensor({0, 2}) + step);
      CHECK(cache.keys.value().data() == memory);
    }
    const Values before = values(cache.keys);
    CHECK(values(td::sum(cache.keys, {1, 2, 3})) == Values{16, 16});
    check_error([&] { decode(x * 2, td::tensor({0, 8})); }, {"offset 8", "0 to 7"});
    check_error([&] { decode(x * 2, td::tensor({-1, 0})); }, {"offset -1"});
    check_error([&] { decode(x * 2, td::tensor({0, 0, 0})); }, {"i32[3]", "each of the 2 rows"});
    check_error([&] { cache.attend(x, x * 2, td::ones({2, 1, 2, 4}), td::tensor(0)); },
                {"KeyValueCache:", "f32[2,1,2,4]", "f32[2,1,8,4]"});
    CHECK(values(cache.keys) == before);
  }
}

TEST_CASE("the GPT decodes a ragged batch, also from quantised embeddings") {
  td::zoo::Gpt model({.vocab_size = 11, .max_positions = 6, .width = 8, .layers = 2, .heads = 2});
  model.wpe.set_weight(td::randn(model.wpe.weight_shape()), td::q8);
  const Tensor tokens = td::randint(0, 11, {2, 6});
  const Tensor whole = model(tokens);
  const td::zoo::Gpt::Cache cache = model.make_cache(2);
  model(td::slice(tokens, 1, 0, 4), cache, td::tensor(0));
  const Tensor at = td::tensor({4, 2});
  const Tensor found = model(td::gather(tokens, td::reshape(at, {2, 1}), 1), cache, at);
  CHECK(relative_error(found, td::gather(whole, td::reshape(at, {2, 1, 1}), 1)) <= 1e-5);
}

TEST_CASE("RMSNorm starts as a plain normalisation, which no finite input overflows") {
  const td::nn::RMSNorm norm(2, {.eps = 0});
  CHECK(norm.state()[0].name == "weight");
  for (const float size : {1e-30F, 1.F, 1e30F})
    CHECK(relative_error(values(norm(td::tensor({1.F, -7.F}) * size)), {0.2, -1.4}) <= 1e-6);
}

TEST_CASE("a decoder's norm, rotation and attention are few kernels in a graph") {
  const td::nn::RMSNorm norm(64);
  const KeyValueCache cache = KeyValueCache::of(1, 2, 16, 16);
  const Tensor frequencies = td::rotary_frequencies(16);
  const auto layers = [&](int count) {
    const auto step = td::trace([&](Tensor x, const Tensor& at) {
      const td::Rotation rotation(at, 1, frequencies);
      for (int i = 0; i < count; ++i) {
        const Tensor heads = td::reshape(norm(x), {1, 4, 1, 16});
        const Tensor pair = td::slice(heads, 1, 0, 2);
        x += td::flatten(cache.attend(td::rotary_embedding(heads, rotation),
                                      td::rotary_embedding(pair, rotation), pair, at));
      }
      return x;
    });
    step(td::randn({64}), td::tensor(3));
    return step.stats().plan.kernels;
  };
  // The norm with one rotation, the other rotation, two writes, and attention.
  CHECK(layers(3) - layers(2) <= 5);
}
