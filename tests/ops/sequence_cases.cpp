// Running sums, ranking, and the ops of a transformer.
#include <cmath>
#include <numeric>

#include "tandem/tests/ops/op_table.h"

namespace {

Array running_sums(const Array& x, bool reverse) {
  return generate(x.shape, [&](const Index& i) {
    double sum = 0;
    for (int64_t j = 0; j < x.shape[1]; ++j)
      sum += (reverse ? j >= i[1] : j <= i[1]) ? x({i[0], j, i[2]}) : 0;
    return sum;
  });
}

OpCase ranking(const char* name, bool largest, bool gives_indices) {
  const auto call = [=](const Tensors& x) {
    const td::TopK top = td::topk(x[0], 3, 1, largest);
    return gives_indices ? top.indices : top.values;
  };
  const auto reference = [=](const Arrays& x) {
    return generate({x[0].shape[0], 3, 2}, [&](const Index& i) {
      std::vector<int64_t> order(7);
      std::iota(order.begin(), order.end(), 0);
      const auto value = [&](int64_t j) { return x[0]({i[0], j, i[2]}); };
      std::ranges::stable_sort(order, {},
                               [&](int64_t j) { return largest ? -value(j) : value(j); });
      return gives_indices ? static_cast<double>(order[i[1]]) : value(order[i[1]]);
    });
  };
  return {name, {{{varied, 7, 2}}}, call, reference, true, !gives_indices, false, false};
}

OpCase suppression() {
  constexpr int64_t boxes = 9, classes = 3, most = 8;
  const auto call = [](const Tensors& x) {
    return td::non_max_suppression(td::concat({x[0], x[1]}, 2), x[2], {0.25, 0.5, most});
  };
  const auto reference = [](const Arrays& x) {
    Array kept{{x[0].shape[0], most}, {}};
    for (int64_t n = 0; n < x[0].shape[0]; ++n) {
      const auto shared_area = [&](int64_t a, int64_t b) {
        double area = 1;
        for (const int64_t axis : {0, 1})
          area *= std::max(std::min(x[1]({n, a, axis}), x[1]({n, b, axis})) -
                               std::max(x[0]({n, a, axis}), x[0]({n, b, axis})),
                           0.0);
        return area;
      };
      Values scores(x[2].data.begin() + (n * boxes * classes),
                    x[2].data.begin() + ((n + 1) * boxes * classes));
      for (int64_t round = 0; round < most; ++round) {
        const int64_t best = std::ranges::max_element(scores) - scores.begin();
        kept.data.push_back(scores[best] > 0.25 ? static_cast<double>(best) : -1);
        scores[best] = 0;
        for (int64_t a = 0, b = best / classes; a < boxes; ++a) {
          if (3 * shared_area(a, b) > shared_area(a, a) + shared_area(b, b))
            scores[(a * classes) + (best % classes)] = 0;
        }
      }
    }
    return kept;
  };
  return {
      "non_max_suppression",
      {{{varied, boxes, 2}, 0, 1}, {{varied, boxes, 2}, 1.2, 2}, {{varied, boxes, classes}, 0, 1}},
      call,
      reference,
      false,
      false};
}

Array normalised_rows(const Arrays& x) {
  return generate(x[0].shape, [&](const Index& i) {
    double mean = 0;
    double variance = 0;
    for (int64_t j = 0; j < 6; ++j) mean += x[0]({i[0], j}) / 6;
    for (int64_t j = 0; j < 6; ++j) variance += std::pow(x[0]({i[0], j}) - mean, 2) / 6;
    return ((x[0](i) - mean) / std::sqrt(variance + 1e-5) * x[1](i)) + x[2](i);
  });
}

Array causally_attended(const Arrays& x, int64_t first_key) {
  return generate(x[2].shape, [&](const Index& i) {
    Values scores(i[1] + 1 - first_key);
    for (int64_t key = first_key; key <= i[1]; ++key) {
      for (int64_t k = 0; k < 4; ++k)
        scores[key - first_key] += x[0]({i[0], i[1], k}) * x[1]({i[0], key, k}) / 2;
    }
    double total = 0;
    double sum = 0;
    for (int64_t key = first_key; key <= i[1]; ++key) {
      const double weight = std::exp(scores[key - first_key] - std::ranges::max(scores));
      total += weight;
      sum += weight * x[2]({i[0], key, i[2]});
    }
    return scores.empty() ? 0 : sum / total;
  });
}

Array scaled_rows(const Arrays& x) {
  return generate(x[0].shape, [&](const Index& i) {
    double squares = 0;
    for (int64_t j = 0; j < 6; ++j) squares += std::pow(x[0]({i[0], j}), 2) / 6;
    return x[0](i) / std::sqrt(squares + 1e-6) * x[1](i);
  });
}

// Two pairs of a head's five elements, from a position for each row.
Array rotated(const Arrays& x) {
  return generate(x[0].shape, [&](const Index& i) {
    if (i[3] == 4) return x[0](i);
    const double angle = (x[1]({i[0]}) + static_cast<double>(i[2])) / (i[3] % 2 == 0 ? 1 : 4);
    const double other = x[0]({i[0], i[1], i[2], i[3] ^ 2});
    return (x[0](i) * std::cos(angle)) + (other * std::sin(i[3] < 2 ? -angle : angle));
  });
}

// Four heads of queries on two of keys, under a bias, from a position for each row.
Array attended_in_groups(const Arrays& x) {
  return generate(x[0].shape, [&](const Index& i) {
    Values scores(static_cast<int64_t>(x[4]({i[0]})) + i[2] + 1);
    for (int64_t key = 0; key < std::ssize(scores); ++key) {
      scores[key] = x[3]({i[2], key});
      for (int64_t k = 0; k < 2; ++k)
        scores[key] += x[0]({i[0], i[1], i[2], k}) * x[1]({i[0], i[1] / 2, key, k}) * 0.75;
    }
    double total = 0;
    double sum = 0;
    for (int64_t key = 0; key < std::ssize(scores); ++key) {
      const double weight = std::exp(scores[key] - std::ranges::max(scores));
      total += weight;
      sum += weight * x[2]({i[0], i[1] / 2, key, i[3]});
    }
    return sum / total;
  });
}

}  // namespace

void add_sequence_ops(OpTable& table) {
  table.cases.insert(
      table.cases.end(),
      {{"cumsum",
        {{{varied, 5, 2}}},
        [](const Tensors& x) { return td::cumsum(x[0], 1); },
        [](const Arrays& x) { return running_sums(x[0], false); },
        true},
       {"cumsum from the end",
        {{{varied, 5, 2}}},
        [](const Tensors& x) { return td::cumsum(x[0], 1, true); },
        [](const Arrays& x) { return running_sums(x[0], true); },
        true},
       suppression(),
       ranking("topk", true, false),
       ranking("topk's indices", true, true),
       ranking("the smallest k's indices", false, true),
       piecewise_constant({"one_hot",
                           {{{varied}, 0, 5, true}},
                           [](const Tensors& x) { return td::one_hot(x[0], 5); },
                           [](const Arrays& x) {
                             return generate({x[0].shape[0], 5}, [&](const Index& i) {
                               return x[0]({i[0]}) == static_cast<double>(i[1]) ? 1 : 0;
                             });
                           }}),
       {"embedding",
        {{{varied, 2}, 0, 500, true}, {{500, 2}}},
        [](const Tensors& x) { return td::embedding(x[0], x[1]); },
        [](const Arrays& x) {
          return generate({x[0].shape[0], 2, 2}, [&](const Index& i) {
            return x[1]({static_cast<int64_t>(x[0]({i[0], i[1]})), i[2]});
          });
        }},
       {"layer_norm",
        {{{varied, 6}}, {{6}}, {{6}}},
        [](const Tensors& x) { return td::layer_norm(x[0], x[1], x[2]); },
        normalised_rows},
       {"rms_norm",
        {{{varied, 6}}, {{6}}},
        [](const Tensors& x) { return td::rms_norm(x[0], x[1]); },
        scaled_rows},
       {"rotary_embedding",
        {{{varied, 2, 3, 5}}, {{varied}, 0, 9, true}},
        [](const Tensors& x) {
          const td::DeviceScope beside(x[0].device());
          const Tensor frequencies = td::rotary_frequencies(4, 16);
          return td::rotary_embedding(x[0], x[1],
                                      td::cast(frequencies, td::compute_dtype(x[0].dtype())));
        },
        rotated},
       {"grouped attention with a bias and positions",
        {{{varied, 4, 2, 2}},
         {{varied, 2, 4, 2}},
         {{varied, 2, 4, 2}},
         {{2, 4}},
         {{varied}, 0, 3, true}},
        [](const Tensors& x) {
          return td::attention(x[0], x[1], x[2], {.mask = x[3], .scale = 0.75, .positions = x[4]});
        },
        attended_in_groups},
       {"causal attention",
        {{{varied, 3, 4}}, {{varied, 3, 4}}, {{varied, 3, 2}}},
        [](const Tensors& x) {
          return td::scaled_dot_product_attention(x[0], x[1], x[2], {.is_causal = true});
        },
        [](const Arrays& x) { return causally_attended(x, 0); }},
       {"attention that leaves the first query no key",
        {{{varied, 3, 4}}, {{varied, 3, 4}}, {{varied, 3, 2}}},
        [](const Tensors& x) {
          const td::DeviceScope beside(x[0].device());
          return td::scaled_dot_product_attention(
              x[0], x[1], x[2], {.mask = td::tensor({0, 1, 1}), .is_causal = true});
        },
        [](const Arrays& x) { return causally_attended(x, 1); }}});
  const Tensor x = td::ones({2, 3});
  table.bad_calls.insert(
      table.bad_calls.end(),
      {{[=] { td::topk(x, 4); }, {"topk:", "k is 4", "f32[2,3]", "use 0 to 3"}},
       {[=] { td::non_max_suppression(x, x); }, {"non_max_suppression:", "f32[2,3]", "[N,B,4]"}},
       {[=] { td::cumsum(x, 2); }, {"cumsum:", "axis 2", "use -2 to 1"}},
       {[] { td::arange(0, 5, 0); }, {"arange:", "by 0", "other than 0"}},
       {[] { td::one_hot(td::tensor({3}), 3); }, {"one_hot:", "label 3", "use 0 to 2"}},
       {[=] { td::embedding(td::tensor({-1}), x); }, {"embedding:", "index -1", "use 0 to 1"}},
       {[=] { td::layer_norm(x, td::ones({2})); }, {"layer_norm:", "f32[2]", "last sizes"}},
       {[=] { td::rms_norm(x, td::ones({2})); }, {"rms_norm:", "f32[2]", "last sizes"}},
       {[] { td::rotary_frequencies(3); }, {"rotary_frequencies:", "width of 3", "even"}},
       {[=] { td::rotary_embedding(x, td::Rotation(x, x)); },
        {"rotary_embedding:", "f32[2,3]", "[batch,heads,positions,width]"}},
       {[=] { td::rotary_embedding(td::ones({1, 1, 2, 4}), td::Rotation(x, x)); },
        {"rotary_embedding:", "3 pair(s)", "f32[1,1,2,4]"}},
       {[=] { td::Rotation(x, 1, td::ones({2})); },
        {"rotary_embedding:", "f32[2,3]", "one integer"}},
       {[] { td::attention(td::ones({1, 3, 2, 2}), td::ones({1, 2, 2, 2}), td::ones({2, 2})); },
        {"attention:", "f32[1,3,2,2]", "must divide"}},
       {[] { td::attention(td::ones({4, 2, 2}), td::ones({2, 2, 2}), td::ones({2, 2})); },
        {"attention:", "f32[4,2,2]", "must broadcast"}},
       {[=] { td::attention(x, x, x, {.mask = x}); }, {"attention:", "f32[2,3]", "must broadcast"}},
       {[=] { td::attention(x, x, x, {.positions = td::tensor(1)}); }, {"offset 1", "0 to 0"}},
       {[=] { td::attention(x, x, x, {.positions = td::tensor({0, 0})}); },
        {"i32[2]", "pass one integer"}},
       {[=] { td::scaled_dot_product_attention(x, td::ones({2, 4}), x); },
        {"attention:", "f32[2,4]", "[...,keys,width]"}}});
}

TEST_CASE("arange counts up and down, and topk puts NaN above every number") {
  CHECK(values(td::arange(2, 9, 3)) == Values{2, 5, 8});
  CHECK(values(td::arange(3, -1, -2)) == Values{3, 1});
  CHECK(td::arange(3, 1).numel() == 0);
  const Tensor x = td::tensor({1.F, not_a_number, inf, 1.F});
  CHECK(values(td::topk(x, 4).indices) == Values{1, 2, 0, 3});
  CHECK(values(td::topk(x, 4, 0, false).indices) == Values{0, 3, 2, 1});
}

TEST_CASE("categorical draws with the chances of the softmax") {
  const Tensor chances = td::tensor({0.0, 0.1, 0.6, 0.3});
  const Tensor drawn =
      td::categorical(td::broadcast_to(td::log(chances) + 5, {40'000, 4}), td::Generator(1));
  const Tensor shares = td::mean(td::one_hot(drawn, 4), 0);
  CHECK(values(shares)[0] == 0);
  CHECK(td::max(td::abs(shares - chances)).item<double>() < 0.01);  // Four standard errors.
}

TEST_CASE("the vector casts give the scalar ones' bits for every 16-bit value and each midpoint") {
  const auto check = []<class T>(T /*type*/) {
    std::vector<T> all(1 << 16);
    std::vector<float> wide;
    for (size_t i = 0; i < all.size(); ++i) {
      all[i].bits = static_cast<uint16_t>(i);
      wide.push_back(all[i]);
    }
    CHECK(same(td::cast(td::tensor(all), td::f32), {wide.begin(), wide.end()}));
    for (size_t i = 1; i < all.size(); ++i) wide.push_back((wide[i - 1] / 2) + (wide[i] / 2));
    wide.insert(wide.begin(), {65519.F, 65520.F, 1e30F, -3.4e38F, 1e-30F});
    Values rounded;
    for (const float value : wide) rounded.push_back(T(value));
    CHECK(same(td::cast(td::tensor(wide), td::dtype_of<T>()), rounded));
  };
  check(td::Half());
  check(td::BFloat16());
}
