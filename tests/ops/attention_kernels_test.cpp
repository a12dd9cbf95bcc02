// Attention at sizes that cross its blocks, against plain loops in double precision.
#include <cmath>
#include <numeric>

#include "tandem/tests/support/checks.h"

namespace {

enum class Mask : uint8_t { none, bools, floats, padding };

struct Problem {
  int64_t batch, heads, key_heads, queries, keys, width, value_width;
  bool is_causal = false;
  Mask mask = Mask::none;
  std::vector<int64_t> positions = {};
};

// Queries, keys, values, and the gradient of the output. Their heads lie side by side in memory.
Tensors operands_of(const Problem& p, td::DType dtype) {
  const td::Generator random(7);
  const auto draw = [&](int64_t heads, int64_t rows, int64_t width) {
    const Tensor x = td::randn({p.batch, rows, heads, width}, td::f32, random);
    return td::swapaxes(td::cast(x, dtype), 1, 2);
  };
  return {draw(p.heads, p.queries, p.width), draw(p.key_heads, p.keys, p.width),
          draw(p.key_heads, p.keys, p.value_width), draw(p.heads, p.queries, p.value_width)};
}

td::AttentionOptions options_of(const Problem& p) {
  td::AttentionOptions options{.is_causal = p.is_causal};
  if (!p.positions.empty()) options.positions = td::tensor(p.positions);
  const td::Generator random(8);
  const Tensor noise = td::randn({p.heads, p.queries, p.keys}, td::f32, random);
  // The second query sees nothing, and the others nothing of the first block.
  const Tensor is_shown = td::logical_and(td::expand_dims(td::arange(p.queries), 1) != 1,
                                          td::arange(p.keys) >= p.keys * 2 / 3);
  if (p.mask == Mask::bools) options.mask = td::logical_and(is_shown, noise > -1);
  if (p.mask == Mask::floats) options.mask = td::where(is_shown, noise, -inf);
  if (p.mask == Mask::padding)
    options.mask = td::randn({p.batch, 1, 1, p.keys}, td::f32, random) > 0;
  return options;
}

// The output and the three gradients.
std::array<Values, 4> by_loops(const Problem& p, const Tensors& x, const Tensor& mask) {
  const Values all[] = {values(x[0]), values(x[1]), values(x[2]), values(x[3])};
  std::array<Values, 4> results{Values(all[3].size()), Values(all[0].size()), Values(all[1].size()),
                                Values(all[2].size())};
  Tensor bias = mask.defined() ? mask : td::tensor(0.F);
  if (bias.dtype() == td::boolean) bias = td::where(bias, 0.F, -inf);
  const Values biases = values(td::broadcast_to(bias, {p.batch, p.heads, p.queries, p.keys}));
  const double scale = 1 / std::sqrt(p.width);
  for (int64_t row = 0; row < p.batch * p.heads * p.queries; ++row) {
    const int64_t head = row / p.queries;
    const int64_t first = head / (p.heads / p.key_heads) * p.keys;
    int64_t seen = p.is_causal ? std::min((row % p.queries) + 1, p.keys) : p.keys;
    if (!p.positions.empty()) seen = p.positions[head / p.heads] + (row % p.queries) + 1;
    const double* query = all[0].data() + (row * p.width);
    const double* upstream = all[3].data() + (row * p.value_width);
    Values weights(seen);
    Values slopes(seen);
    double total = 0;
    double mean_slope = 0;
    for (int64_t j = 0; j < seen; ++j) {
      const double* key = all[1].data() + ((first + j) * p.width);
      const double* value = all[2].data() + ((first + j) * p.value_width);
      const double score = std::inner_product(query, query + p.width, key, 0.0) * scale;
      total += weights[j] = std::exp(score + biases[(row * p.keys) + j]);
      slopes[j] = std::inner_product(upstream, upstream + p.value_width, value, 0.0);
      mean_slope += weights[j] * slopes[j];
    }
    const auto add = [&](int result, int64_t at, double factor, const double* from, int64_t count) {
      double* to = results[result].data() + (at * count);
      for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
    };
    for (int64_t j = 0; j < seen && total != 0; ++j) {
      const double weight = weights[j] / total;
      const double slope = weight * (slopes[j] - (mean_slope / total)) * scale;
      add(0, row, weight, all[2].data() + ((first + j) * p.value_width), p.value_width);
      add(1, row, slope, all[1].data() + ((first + j) * p.width), p.width);
      add(2, first + j, slope, query, p.width);
      add(3, first + j, weight, upstream, p.value_width);
    }
  }
  return results;
}

Tensors by_op(const Tensors& x, const td::AttentionOptions& options) {
  td::Tape tape;
  const Tensors sources{x[0], x[1], x[2]};
  for (const Tensor& source : sources) tape.watch(source);
  const Tensor output = td::attention(x[0], x[1], x[2], options);
  const Tensors gradients = tape.gradient(td::sum(output * x[3]), sources);
  return {output, gradients[0], gradients[1], gradients[2]};
}

// In 16 bits, the rounding of the result, and that of the output which the gradient reads.
double tolerance(td::DType dtype) {
  if (dtype == td::f64) return 1e-13;
  return dtype == td::f32 ? 3e-6 : dtype == td::f16 ? 0x1p-9 : 0x1p-6;
}

Tensor by_columns(const Tensor& x) { return td::transpose(td::contiguous(td::transpose(x))); }

void check_problem(const Problem& p) {
  INFO(p.heads, " heads on ", p.key_heads, ", ", p.queries, " queries, ", p.keys, " keys, width ",
       p.width, ", mask ", static_cast<int>(p.mask));
  const td::AttentionOptions options = options_of(p);
  for (const td::DType dtype : {td::f32, td::f64, td::bf16, td::f16}) {
    // The mock of a GPU is slow. There, only the tiles of a wide head depend on the dtype.
    if (!td::default_device().is_cpu() && dtype != td::f32 && p.width < 100) continue;
    Tensors x = operands_of(p, dtype);
    const std::array expected = by_loops(p, x, options.mask);
    for (const int threads : {1, 2, 3}) {
      INFO(to_string(dtype), " on ", threads);
      td::set_num_threads(threads);
      const Tensors found = by_op(x, options);
      for (size_t i = 0; i < found.size(); ++i) {
        CHECK(found[i].dtype() == dtype);
        CHECK_MESSAGE(relative_error(values(found[i]), expected[i]) <= tolerance(dtype), i);
      }
      for (Tensor& operand : x)
        operand = threads == 1 ? td::contiguous(operand) : by_columns(operand);
      if (!td::default_device().is_cpu()) break;
    }
  }
}

}  // namespace

TEST_CASE("attention and its gradient match plain loops over many queries") {
  check_problem({2, 2, 2, 37, 101, 7, 19});
  check_problem({1, 1, 1, 300, 210, 16, 8, true});
  check_problem({1, 6, 2, 50, 130, 32, 32, true});
  check_problem({1, 2, 1, 20, 40, 150, 135});
  check_problem({2, 3, 1, 21, 200, 8, 8, false, Mask::none, {170, 3}});
  for (const Mask mask : {Mask::bools, Mask::floats, Mask::padding})
    check_problem({2, 2, 1, 19, 150, 6, 5, mask == Mask::padding, mask});
}

TEST_CASE("attention and its gradient match plain loops over few queries") {
  check_problem({1, 9, 3, 1, 300, 64, 64, false, Mask::none, {290}});
  check_problem({3, 2, 1, 2, 400, 32, 20, false, Mask::none, {0, 398, 97}});
  check_problem({1, 1, 1, 1, 700, 50, 70});
  check_problem({1, 7, 1, 1, 100, 5, 3});
  for (const Mask mask : {Mask::bools, Mask::floats, Mask::padding})
    check_problem({1, 1, 1, 3, 600, 32, 32, false, mask});
}

TEST_CASE("attention reads nothing past a row's last query") {
  td::set_num_threads(2);
  for (const int64_t queries : {1, 20}) {
    const Problem p{2, 4, 2, queries, 150, 32, 32, false, Mask::none, {5, 101}};
    Tensors x = operands_of(p, td::f32);
    const std::array expected = by_loops(p, x, {});
    const Tensor ends = td::reshape(td::tensor(p.positions) + queries, {2, 1, 1, 1});
    for (const int i : {1, 2})
      x[i] = td::contiguous(
          td::where(td::expand_dims(td::arange(p.keys), 1) < ends, x[i], not_a_number));
    const Tensors found = by_op(x, options_of(p));
    for (size_t i = 0; i < found.size(); ++i)
      CHECK(relative_error(values(found[i]), expected[i]) <= tolerance(td::f32));
  }
}

TEST_CASE("attention under a huge finite mask weighs the keys evenly in both passes") {
  for (const int64_t queries : {1, 20}) {
    const Tensors x{td::ones({queries, 2}), td::ones({4, 2}), td::ones({4, 1}),
                    td::ones({queries, 1})};
    const Tensors found = by_op(x, {.mask = td::full({4}, std::numeric_limits<float>::lowest())});
    CHECK(values(found[0]) == Values(queries, 1));
    CHECK(values(found[3]) == Values(4, static_cast<double>(queries) / 4));
  }
}

TEST_CASE("attention takes keys and values of other dtypes, and leading axes that broadcast") {
  const Problem p{2, 4, 1, 3, 9, 8, 8};
  Tensors x = operands_of(p, td::f32);
  x[1] = td::cast(x[1], td::bf16);
  x[2] = td::cast(x[2], td::f16);
  const Tensor found = td::attention(x[0], x[1], x[2]);
  CHECK(found.dtype() == td::f32);
  CHECK(relative_error(values(found), by_loops(p, x, {})[0]) <= tolerance(td::f32));

  const Tensor query = td::randn({2, 1, 4, 3, 8});
  const Tensor key = td::randn({3, 2, 9, 8});
  const Tensor value = td::randn({9, 5});
  const Tensor mask = td::randn({2, 1, 1, 1, 1, 9});
  const Tensor keys = td::take(key, td::tensor({0, 0, 1, 1}), 1);
  const Tensor scores = (td::matmul(query, td::swapaxes(keys, -1, -2)) * 0.3) + mask;
  const Tensor broadcast = td::attention(query, key, value, {.mask = mask, .scale = 0.3});
  CHECK(broadcast.shape() == Shape{2, 2, 3, 4, 3, 5});
  CHECK(relative_error(broadcast, td::matmul(td::softmax(scores), value)) <= tolerance(td::f32));
}

TEST_CASE("attention and its gradient hold no matrix of scores") {
  if (!td::default_device().is_cpu()) return;  // The mock of a GPU would take minutes.
  td::set_num_threads(2);
  const Tensors x = operands_of({1, 2, 1, 4096, 4096, 8, 8}, td::bf16);
  const Tensor mask = td::broadcast_to(td::arange(4096) != 7, {4096, 4096});
  td::reset_peak_memory();
  const Tensors found = by_op(x, {.mask = mask, .is_causal = true});
  const td::MemoryStats memory = td::memory_stats();
  CHECK(memory.peak_bytes - memory.in_use_bytes < 4 << 20);
}

TEST_CASE("rounding attention's result to 16 bits does not spoil its gradient") {
  const Tensor key = td::randn({2, 8, 64}) + 10;
  const Tensor value = td::randn({2, 8, 64}) + 100;
  const Tensor query = td::randn({2, 3, 64});
  const auto slopes = td::grad(
      [&](const Tensor& q) { return td::sum(td::cast(td::attention(q, key, value), td::f32)); });
  const Tensor exact = slopes(query);
  const td::Autocast mixed(td::bf16);
  CHECK(relative_error(slopes(query), exact) <= 0x1p-8);
}

TEST_CASE("the weights in attention's gradient add up to 1, also at large scores") {
  for (const int64_t queries : {1, 3, 4, 8, 9, 33, 35, 40}) {
    const Tensors x = operands_of({2, 4, 4, queries, 200, 24, 8}, td::f32);
    const auto total = [&](const Tensor& value) {
      return td::sum(td::attention(30 * x[0], 30 * x[1], value) * x[3]);
    };
    CHECK(relative_error(td::sum(td::grad(total)(x[2]), 2), td::sum(x[3], 2)) < 1e-6);
  }
}
