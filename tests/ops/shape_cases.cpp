// Reductions, views, joins and indexing.
#include <cmath>
#include <numeric>

#include "tandem/tests/ops/op_table.h"

namespace {

using Call = std::function<Tensor(const Tensors&)>;

Index with(Index index, int axis, int64_t value) {
  index[axis] = value;
  return index;
}

// `axes` is in rising order. `fold` sees the reduced elements in row-major order.
OpCase reduction(const char* name, const Shape& shape, const Index& axes, bool keepdims, Call call,
                 double (*fold)(const Values&)) {
  const auto reference = [=](const Arrays& x) {
    Shape kept = x[0].shape;
    Shape reduced;
    for (const int64_t axis : axes) reduced.push_back(std::exchange(kept[axis], 1));
    Array result = generate(kept, [&](Index at) {
      return fold(generate(reduced, [&](const Index& inner) {
                    for (int i = 0; i < axes.size(); ++i) at[axes[i]] = inner[i];
                    return x[0](at);
                  }).data);
    });
    for (int i = axes.size() - 1; i >= 0 && !keepdims; --i)
      result.shape.erase(static_cast<int>(axes[i]));
    return result;
  };
  return {name, {{shape}}, std::move(call), reference, true};
}

double total(const Values& v) { return std::accumulate(v.begin(), v.end(), 0.0); }
double average(const Values& v) { return total(v) / static_cast<double>(v.size()); }

double variance(const Values& v) {
  double squares = 0;
  for (const double x : v) squares += (x - average(v)) * (x - average(v));
  return squares / static_cast<double>(v.size());
}

// The place of the first NaN, or else of the first largest value times `Sign`.
template <int Sign>
double place_of_extreme(const Values& v) {
  const auto nan = std::ranges::find_if(v, [](double x) { return std::isnan(x); });
  const auto best = std::ranges::max_element(v, {}, [](double x) { return Sign * x; });
  return static_cast<double>((nan != v.end() ? nan : best) - v.begin());
}

template <int Sign>
double extreme(const Values& v) {
  return v[static_cast<size_t>(place_of_extreme<Sign>(v))];
}

double log_sum_exp(const Values& v) {
  const double largest = extreme<1>(v);
  if (!std::isfinite(largest)) return largest;
  double sum = 0;
  for (const double x : v) sum += std::exp(x - largest);
  return largest + std::log(sum);
}

void add_reductions(std::vector<OpCase>& cases) {
  const Shape cube{varied, 4, 5};
  cases.insert(
      cases.end(),
      {
          reduction(
              "sum of all", cube, {0, 1, 2}, false, [](const Tensors& x) { return td::sum(x[0]); },
              total),
          reduction(
              "sum of columns", cube, {0}, false, [](const Tensors& x) { return td::sum(x[0], 0); },
              total),
          reduction(
              "sum of wide columns", {3, varied}, {0}, false,
              [](const Tensors& x) { return td::sum(x[0], 0); }, total),
          reduction(
              "sum of two axes", cube, {0, 2}, true,
              [](const Tensors& x) { return td::sum(x[0], {0, -1}, true); }, total),
          reduction(
              "mean", cube, {1}, false, [](const Tensors& x) { return td::mean(x[0], 1); },
              average),
          reduction(
              "var", cube, {1, 2}, false, [](const Tensors& x) { return td::var(x[0], {1, 2}); },
              variance),
          reduction(
              "logsumexp", cube, {2}, false,
              [](const Tensors& x) { return td::logsumexp(x[0], -1); }, log_sum_exp),
          {"grad_norm",
           {{cube}},
           [](const Tensors& x) { return td::nn::grad_norm({x[0] + 3}); },
           [](const Arrays& x) {
             double norm = 0;
             for (const double value : x[0].data) norm += (value + 3) * (value + 3);
             return Array{{}, {std::sqrt(norm)}};
           }},
          rough_at_zero(reduction(
              "max", cube, {1}, false, [](const Tensors& x) { return td::max(x[0], 1); },
              extreme<1>)),
          rough_at_zero(reduction(
              "min", {varied, 40}, {1}, true,
              [](const Tensors& x) { return td::min(x[0], 1, true); }, extreme<-1>)),
          piecewise_constant(reduction(
              "argmax", cube, {1}, false, [](const Tensors& x) { return td::argmax(x[0], 1); },
              place_of_extreme<1>)),
          piecewise_constant(reduction(
              "argmin", {4, 5}, {0, 1}, false, [](const Tensors& x) { return td::argmin(x[0]); },
              place_of_extreme<-1>)),
          piecewise_constant(reduction(
              "any", cube, {1}, false, [](const Tensors& x) { return td::any(x[0] > 1, 1); },
              [](const Values& v) {
                return std::ranges::any_of(v, [](double x) { return x > 1; }) ? 1.0 : 0.0;
              })),
          piecewise_constant(reduction(
              "all", cube, {1}, false, [](const Tensors& x) { return td::all(x[0] > -1, 1); },
              [](const Values& v) {
                return std::ranges::all_of(v, [](double x) { return x > -1; }) ? 1.0 : 0.0;
              })),
      });
}

// A case whose result has `shape(n)`, where n is the first size of the first input.
OpCase moving(const char* name, std::vector<Input> inputs, Call call, Shape shape,
              double (*element)(const Arrays&, const Index&)) {
  const auto reference = [=](const Arrays& x) {
    Shape sized = shape;
    std::ranges::replace(sized, varied, x[0].shape[0]);
    return generate(sized, [&](const Index& i) { return element(x, i); });
  };
  return {name, std::move(inputs), std::move(call), reference, true};
}

void add_views(std::vector<OpCase>& cases) {
  const std::vector<Input> cube{{{varied, 4, 6}}};
  cases.insert(
      cases.end(),
      {
          moving(
              "reshape", cube,
              [](const Tensors& x) { return td::reshape(x[0], {x[0].size(0), 3, 8}); },
              {varied, 3, 8},
              [](const Arrays& x, const Index& i) {
                return x[0].data[(i[0] * 24) + (i[1] * 8) + i[2]];
              }),
          moving(
              "flatten and expand_dims", cube,
              [](const Tensors& x) { return td::expand_dims(td::flatten(x[0], 1), 1); },
              {varied, 1, 24},
              [](const Arrays& x, const Index& i) { return x[0].data[(i[0] * 24) + i[2]]; }),
          moving(
              "transpose", cube, [](const Tensors& x) { return td::transpose(x[0], {2, 0, 1}); },
              {6, varied, 4},
              [](const Arrays& x, const Index& i) { return x[0]({i[1], i[2], i[0]}); }),
          moving(
              "contiguous", cube,
              [](const Tensors& x) { return td::contiguous(td::transpose(x[0])); }, {6, 4, varied},
              [](const Arrays& x, const Index& i) { return x[0]({i[2], i[1], i[0]}); }),
          moving(
              "broadcast_to", {{{varied, 1, 3}}},
              [](const Tensors& x) { return td::broadcast_to(x[0], {2, x[0].size(0), 4, 3}); },
              {2, varied, 4, 3}, [](const Arrays& x, const Index& i) { return x[0](i); }),
          moving(
              "slice", cube, [](const Tensors& x) { return td::slice(x[0], -1, -5, 100, 2); },
              {varied, 4, 3},
              [](const Arrays& x, const Index& i) { return x[0](with(i, 2, 1 + (2 * i[2]))); }),
          moving(
              "slices along two axes", cube,
              [](const Tensors& x) {
                return td::slice(x[0], 1, 1, 2) * td::slice(x[0], 2, 3, 4) +
                       td::slice(x[0], 1, 3, 4) + x[0];
              },
              {varied, 4, 6},
              [](const Arrays& x, const Index& i) {
                return (x[0](with(i, 1, 1)) * x[0](with(i, 2, 3))) + x[0](with(i, 1, 3)) + x[0](i);
              }),
          moving(
              "split", cube,
              [](const Tensors& x) {
                return td::split(x[0], 3, 2)[2] - td::split_sizes(x[0], {1, 2, 3}, 2)[1];
              },
              {varied, 4, 2},
              [](const Arrays& x, const Index& i) {
                return x[0](with(i, 2, i[2] + 4)) - x[0](with(i, 2, i[2] + 1));
              }),
          moving(
              "concat", {{{varied, 2, 3}}, {{varied, 4, 3}}},
              [](const Tensors& x) { return td::concat({x[0], x[1]}, 1); }, {varied, 6, 3},
              [](const Arrays& x, const Index& i) {
                return i[1] < 2 ? x[0](i) : x[1](with(i, 1, i[1] - 2));
              }),
          moving(
              "stack", {{{varied, 3}}, {{varied, 3}}},
              [](const Tensors& x) { return td::stack(x, -1); }, {varied, 3, 2},
              [](const Arrays& x, const Index& i) { return x[i[2]]({i[0], i[1]}); }),
          moving(
              "pad", cube,
              [](const Tensors& x) { return td::pad(x[0], {{0, 0}, {1, 0}, {2, 1}}, 7); },
              {varied, 5, 9},
              [](const Arrays& x, const Index& i) {
                return i[1] < 1 || i[2] < 2 || i[2] > 7 ? 7 : x[0]({i[0], i[1] - 1, i[2] - 2});
              }),
      });
}

int64_t wrapped(double index, int64_t size) { return (static_cast<int64_t>(index) + size) % size; }

void add_indexing(std::vector<OpCase>& cases) {
  const Input cube{{varied, 4, 6}};
  cases.insert(
      cases.end(),
      {
          moving(
              "gather", {cube, {{varied, 5, 6}, -4, 4, true}},
              [](const Tensors& x) { return td::gather(x[0], x[1], 1); }, {varied, 5, 6},
              [](const Arrays& x, const Index& i) {
                return x[0](with(i, 1, wrapped(x[1](i), 4)));
              }),
          moving(
              "take", {cube, {{2, 3}, 0, 4, true}},
              [](const Tensors& x) { return td::take(x[0], x[1], 1); }, {varied, 2, 3, 6},
              [](const Arrays& x, const Index& i) {
                return x[0]({i[0], wrapped(x[1]({i[1], i[2]}), 4), i[3]});
              }),
          moving(
              "scatter_add", {cube, {{varied, 5, 1}, -4, 4, true}, {{varied, 5, 6}}},
              [](const Tensors& x) { return td::scatter_add(x[0], x[1], x[2], 1); }, {varied, 4, 6},
              [](const Arrays& x, const Index& i) {
                double sum = x[0](i);
                for (int64_t j = 0; j < 5; ++j)
                  sum += wrapped(x[1](with(i, 1, j)), 4) == i[1] ? x[2](with(i, 1, j)) : 0;
                return sum;
              }),
          moving(
              "slice_at", {cube, {{}, 0, 4, true}},
              [](const Tensors& x) { return td::slice_at(x[0], 2, x[1], 3); }, {varied, 4, 3},
              [](const Arrays& x, const Index& i) {
                return x[0](with(i, 2, i[2] + wrapped(x[1].data[0], 6)));
              }),
      });
}

}  // namespace

void add_shape_ops(OpTable& table) {
  add_reductions(table.cases);
  add_views(table.cases);
  add_indexing(table.cases);
  const Tensor x = td::ones({2, 3});
  table.bad_calls.insert(
      table.bad_calls.end(),
      {
          {[=] { td::sum(x, 2); }, {"sum:", "axis 2", "f32[2,3]", "use -2 to 1"}},
          {[=] { td::mean(x, {0, -2}); }, {"mean:", "[0,-2]", "list each once"}},
          {[] { td::max(td::ones({0})); }, {"max:", "f32[0]", "check for an empty tensor"}},
          {[] { td::argmax(td::ones({2, 0}), 1); },
           {"argmax:", "f32[2,0]", "check for an empty tensor"}},
          {[=] { td::reshape(x, {4, -1}); },
           {"reshape:", "f32[2,3]", "[4,-1]", "must have that product"}},
          {[=] { td::reshape(x, {-1, -1}); }, {"reshape:", "[-1,-1]", "all sizes but one"}},
          {[=] { td::transpose(x, {0, 0}); },
           {"transpose:", "[0,0]", "f32[2,3]", "each axis once"}},
          {[=] { td::broadcast_to(x, {3}); },
           {"broadcast_to:", "f32[2,3]", "[3]", "must match or be 1"}},
          {[=] { td::squeeze(x, 0); }, {"squeeze:", "f32[2,3]", "slice or reduce"}},
          {[=] { td::slice(x, 0, 0, 2, 0); }, {"slice:", "step is 0", "use 1 or more"}},
          {[=] { td::split(x, 2, 1); }, {"split:", "f32[2,3]", "2 equal parts", "split_sizes"}},
          {[=] { td::split_sizes(x, {1, 1}, 1); }, {"split_sizes:", "f32[2,3]", "add up to 3"}},
          {[=] { td::concat({x, td::ones({2, 4})}); },
           {"concat:", "f32[2,3]", "f32[2,4]", "must match"}},
          {[=] { td::stack({x, td::ones({3})}); },
           {"stack:", "f32[2,3]", "f32[3]", "must be the same"}},
          {[=] { td::pad(x, {{1, 1}}); }, {"pad:", "f32[2,3]", "one per axis"}},
          {[=] { td::gather(x, x, 0); }, {"gather:", "f32[2,3]", "cast them to i64"}},
          {[=] { td::take(x, td::tensor({9}), 1); },
           {"take:", "index 9", "3 items", "use -3 to 2"}},
          {[=] { td::scatter_add(x, td::tensor({-3}, {1, 1}), td::ones({}), 0); },
           {"scatter_add:", "index -3", "use -2 to 1"}},
          {[=] { td::slice_at(x, 1, td::tensor({2}), 2); },
           {"slice_offset:", "offset 2", "size 3", "0 to 1"}},
          {[] { td::zeros({1, 1, 1, 1, 1, 1, 1, 1, 1}); }, {"at most 8 axes", "reshape"}},
          {[] { td::randint(3, 3, {1}); }, {"randint:", "[3, 3)", "must hold"}},
      });
}
