// Operators that combine the values along some axes.
#include <cmath>

#include "tandem/models/onnx/internal/operator.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/index.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/internal/statistics.h"
#include "tandem/ops/join.h"
#include "tandem/ops/math.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/sequence.h"
#include "tandem/ops/softmax.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::onnx_format {
namespace {

// `reduce` keeps the axes.
Operator reduction(std::string_view name, Tensor (*reduce)(const Tensor&, const Dims&)) {
  const auto run = [reduce](const Call& c) {
    const Tensor& x = c[0];
    std::set<int64_t> listed;
    for (const int64_t axis : c.list("axes", 1))
      listed.insert(resolve_axis("axes", axis, x.spec()));
    const Dims axes = listed.empty() && !c.flag("noop_with_empty_axes")
                          ? all_axes(x.rank())
                          : Dims(Integers(listed.begin(), listed.end()));
    const Tensor y = cast(reduce(cast(x, compute_dtype(x.dtype())), axes), x.dtype());
    Shape shape = y.shape();
    for (int i = c.flag("keepdims", true) ? 0 : axes.size(); i-- > 0;)
      shape.erase(static_cast<int>(axes[i]));
    return reshape(y, shape);
  };
  return {name, 1, "axes keepdims noop_with_empty_axes", run, 1};
}

int64_t count_along(const Tensor& x, const Dims& axes) {
  int64_t count = 1;
  for (const int64_t axis : axes) count *= x.shape()[axis];
  return count;
}

Tensor as_float(const Tensor& x) { return is_float(x.dtype()) ? x : cast(x, f64); }

// The mean of integers is rounded toward zero. Their quotients and remainders are summed apart, so
// that it is exact even where their sum would overflow.
Tensor mean_over(const Tensor& x, const Dims& axes) {
  if (is_float(x.dtype())) return mean(x, axes, true);
  const Tensor wide = cast(x, i64);
  const int64_t count = count_along(x, axes);
  const Tensor remainders = sum(fmod(wide, count), axes, true);
  const Tensor whole =
      sum(truncate_divide(wide, count), axes, true) + truncate_divide(remainders, count);
  const Tensor rest = sign(fmod(remainders, count));
  return where(sign(whole) * rest < 0, whole + rest, whole);
}

// The largest of nothing is the least value that the dtype has, and the other way round.
template <bool Largest>
Tensor extreme_over(const Tensor& x, const Dims& axes) {
  if (count_along(x, axes) != 0) return Largest ? max(x, axes, true) : min(x, axes, true);
  return cast(
      full(sum(x, axes, true).shape(), Largest ? (x.dtype() == boolean ? 0 : -HUGE_VAL) : HUGE_VAL),
      x.dtype());
}

// At 0 its gradient is 0, as in PyTorch.
Tensor length_over(const Tensor& x, const Dims& axes) {
  const Tensor squares = squares_over(as_float(x), axes);
  return sqrt(where(squares == 0, 0, squares));
}

// A sum near 1 would round away the digits of its logarithm, so there the 1 is taken from the whole
// parts first.
Tensor log_of_sum(const Tensor& all, const Dims& axes) {
  const Tensor x = as_float(all);
  const Tensor plain = log(sum(x, axes, true));
  const Tensor is_near = abs(plain) < 0.5;
  const Tensor whole = trunc(x);
  const Tensor excess = (sum(whole, axes, true) - 1) + sum(x - whole, axes, true);
  return where(is_near, log1p(where(is_near, excess, 0)), plain);
}

// The op sums in f64, which keeps the digits of a result near 0 only for narrower floats.
Tensor log_chances(const Tensor& x, int axis) {
  if (x.dtype() != f64 || x.numel() == 0) return log_softmax(x, axis);
  const Tensor shifted = x - stop_gradient(max(x, axis, true));
  return shifted - log_of_sum(exp(shifted), {axis});
}

Operator position_of(std::string_view name,
                     Tensor (*find)(const Tensor&, std::optional<int>, bool)) {
  const auto run = [find](const Call& c) {
    const int axis = c.axis(0);
    const bool keeps = c.flag("keepdims", true);
    if (!c.flag("select_last_index")) return find(c[0], axis, keeps);
    const int64_t last = c[0].size(axis) - 1;
    return last - find(flip(c[0], axis), axis, keeps);
  };
  return {name, 1, "axis keepdims select_last_index", run};
}

// Before opset 13 it spans every axis from `axis` on.
Operator normalising(std::string_view name, Tensor (*normalise)(const Tensor&, int)) {
  const auto run = [normalise](const Call& c) {
    const Tensor& x = c[0];
    if (c.opset >= 13) return normalise(x, c.axis(-1));
    return reshape(normalise(flatten(x, c.axis(1)), -1), x.shape());
  };
  return {name, 1, "axis", run};
}

Tensor first_largest(const Tensor& x, int axis) {
  if (x.numel() == 0) return x;
  const int own = resolve_axis("Hardmax", axis, x.spec());
  return cast(argmax(x, own, true) == along_axis(arange(x.size(own)), own, x.rank()), x.dtype());
}

// Moves the items along `axis` by `steps`, and fills up with `value`.
Tensor shifted(const Tensor& x, int axis, int64_t steps, Scalar value) {
  std::vector<std::pair<int64_t, int64_t>> widths(x.rank());
  (steps < 0 ? widths[axis].second : widths[axis].first) = std::abs(steps);
  return slice(pad(x, widths, value), axis, widths[axis].second,
               widths[axis].second + x.size(axis));
}

Operator running(std::string_view name, int64_t since,
                 Tensor (*accumulate)(const Tensor&, int, bool), int identity) {
  const auto run = [=](const Call& c) {
    const int axis = resolve_axis("axis", c[1].item<int64_t>(), c[0].spec());
    const bool reverse = c.flag("reverse");
    const Tensor x = c.flag("exclusive") ? shifted(c[0], axis, reverse ? -1 : 1, identity) : c[0];
    return cast(accumulate(x, axis, reverse), x.dtype());
  };
  return {name, since, "exclusive reverse", run, 1};
}

// Each item takes in the totals that lie 1, 2, 4... places before it.
Tensor running_log_sum_exp(const Call& c) {
  const int axis = c.axis(0);
  Tensor totals = cast(c[0], compute_dtype(c[0].dtype()));
  for (int64_t reach = 1; reach < totals.size(axis); reach *= 2) {
    const Tensor earlier = shifted(totals, axis, reach, -HUGE_VAL);
    const Tensor larger = maximum(totals, earlier);
    totals =
        where(isfinite(larger), larger + log1p(exp(minimum(totals, earlier) - larger)), larger);
  }
  return cast(totals, c[0].dtype());
}

Outputs top(const Call& c) {
  const TopK found = topk(c[0], c.has(1) ? c[1].item<int64_t>() : c.get<int64_t>("k"), c.axis(-1),
                          c.flag("largest", true));
  return {std::array{found.values, found.indices}};
}

}  // namespace

Tensor squares_over(const Tensor& x, const Dims& axes) {
  return apply(ops::sum_squares, {x}, Attrs::of(ReduceAttrs{Axes(axes).mask("axes", x.spec()), 1}));
}

std::vector<Operator> reduction_operators() {
  using X = const Tensor&;
  using A = const Dims&;
  return {
      reduction("ReduceSum", [](X x, A axes) { return sum(x, axes, true); }),
      reduction("ReduceMean", mean_over),
      reduction("ReduceMax", extreme_over<true>),
      reduction("ReduceMin", extreme_over<false>),
      reduction("ReduceProd", [](X x, A axes) { return prod(x, axes, true); }),
      reduction("ReduceLogSum", log_of_sum),
      reduction("ReduceL1", [](X x, A axes) { return sum(abs(x), axes, true); }),
      reduction("ReduceL2", length_over),
      reduction("ReduceSumSquare", [](X x, A axes) { return sum(square(x), axes, true); }),
      reduction("ReduceLogSumExp", [](X x, A axes) { return logsumexp(as_float(x), axes, true); }),
      position_of("ArgMax", argmax),
      position_of("ArgMin", argmin),
      normalising("Softmax", softmax),
      normalising("LogSoftmax", log_chances),
      normalising("Hardmax", first_largest),
      running("CumSum", 11, cumsum, 0),
      running("CumProd", 26, cumprod, 1),
      {"LogCumSumExp", 29, "axis", running_log_sum_exp},
      {"TopK", 1, "axis k largest sorted", top, 1, 2},
      {"GlobalAveragePool", 1, "",
       [](const Call& c) { return mean(c[0], axes_from(2, c[0]), true); }},
      {"GlobalLpPool", 2, "p",
       [](const Call& c) {
         return vector_norm(c[0], static_cast<double>(c.get<int64_t>("p", 2)), axes_from(2, c[0]),
                            true);
       }},
      {"GlobalMaxPool", 1, "",
       [](const Call& c) { return extreme_over<true>(c[0], axes_from(2, c[0])); }},
  };
}

}  // namespace tandem::onnx_format
