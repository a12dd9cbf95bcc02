#include "tandem/ops/reduce.h"

#include <cmath>

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/internal/batching.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/internal/statistics.h"
#include "tandem/ops/math.h"
#include "tandem/ops/nests/writer.h"
#include "tandem/ops/view.h"

namespace tandem {
namespace {

Shape kept_shape(Shape shape, const ReduceAttrs& attrs) {
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (attrs.reduces(axis)) shape[axis] = 1;
  }
  return shape;
}

int64_t reduced_count(const Spec& x, const ReduceAttrs& attrs) {
  int64_t count = 1;
  for (int axis = 0; axis < x.rank(); ++axis) count *= attrs.reduces(axis) ? x.shape()[axis] : 1;
  return count;
}

Spec reduced_spec(const Signature& call, DType dtype) {
  const auto attrs = call.attrs.as<ReduceAttrs>();
  const Spec kept = call.inputs[0].dense(dtype, kept_shape(call.inputs[0].shape(), attrs));
  Shape shape = kept.shape();
  Strides strides = kept.strides();
  for (int axis = kept.rank() - 1; axis >= 0 && attrs.keepdims == 0; --axis) {
    if (!attrs.reduces(axis)) continue;
    shape.erase(axis);
    strides.erase(axis);
  }
  return {dtype, shape, strides, kept.device()};
}

DType float_result(DType dtype) { return is_float(dtype) ? dtype : f32; }

std::vector<Spec> sum_shape(const Signature& call) {
  const DType dtype = call.inputs[0].dtype();
  return {reduced_spec(call, is_float(dtype) ? dtype : i64)};
}

std::vector<Spec> statistic_shape(const Signature& call) {
  return {reduced_spec(call, float_result(call.inputs[0].dtype()))};
}

template <bool GivesIndex>
std::vector<Spec> extreme_shape(const Signature& call) {
  const Spec& x = call.inputs[0];
  if (reduced_count(x, call.attrs.as<ReduceAttrs>()) == 0) {
    fail("{}: {} has no elements along the reduced axes; check for an empty tensor first",
         call.op.name, x);
  }
  return {reduced_spec(call, GivesIndex ? i64 : x.dtype())};
}

Tensor with_reduced_axes(const GradientCall& call, const Tensor& reduced) {
  return reshape(reduced, kept_shape(call.input_spec(0).shape(), call.attrs().as<ReduceAttrs>()));
}

void sum_gradient(GradientCall& call) {
  call.set(0, broadcast_to(with_reduced_axes(call, call.upstream()), call.input_spec(0).shape()));
}

// The upstream gradient, shared among the elements that each result was taken over.
Tensor upstream_by_element(const GradientCall& call, const Tensor& upstream) {
  return with_reduced_axes(call, upstream) /
         reduced_count(call.input_spec(0), call.attrs().as<ReduceAttrs>());
}

Axes axes_of(const GradientCall& call) {
  Dims axes;
  for (int axis = 0; axis < call.input_spec(0).rank(); ++axis) {
    if (call.attrs().as<ReduceAttrs>().reduces(axis)) axes.push_back(axis);
  }
  return axes;
}

// `(x - mean(x)) * factor`, for an `x` whose mean is small.
Tensor centred_times(const Tensor& x, const Axes& axes, const Tensor& factor) {
  return multiply_add(x, factor, -(mean(x, axes, true) * factor));
}

void mean_gradient(GradientCall& call) {
  call.set(0, broadcast_to(upstream_by_element(call, call.upstream()), call.input_spec(0).shape()));
}

void variance_gradient(GradientCall& call) {
  const Tensor& x = call.input(0);
  const Axes axes = axes_of(call);
  const Tensor factor = upstream_by_element(call, detail::widened(call.upstream())) * 2;
  call.set(0, cast(centred_times(detail::roughly_centred(detail::widened(x), axes), axes, factor),
                   x.dtype()));
}

// The cube of the result is spread over both factors, as it alone could underflow.
void inverse_deviation_gradient(GradientCall& call) {
  const Tensor& y = call.output();
  call.set(0, centred_times(call.input(0), axes_of(call), y) *
                  -(upstream_by_element(call, call.upstream()) * y * y));
}

void sum_squares_gradient(GradientCall& call) {
  const Tensor& x = call.input(0);
  call.set(0, cast(x * cast(call.upstream() * 2, compute_dtype(x.dtype())), x.dtype()));
}

void extreme_gradient(GradientCall& call) {
  const Tensor& x = call.input(0);
  const Tensor best = with_reduced_axes(call, call.output());
  const Tensor wins = logical_or(x == best, isnan(x));
  const Tensor share =
      detail::widened(with_reduced_axes(call, call.upstream())) / sum_to_shape(wins, best.shape());
  call.set(0, where(wins, cast(share, x.dtype()), 0));
}

// The output of a reduction, with the rank of its input.
nests::Placed kept_output(const detail::NestWriter& call) {
  const auto attrs = call.attrs->as<ReduceAttrs>();
  nests::Placed output = call.outputs[0];
  for (int axis = 0; axis < call.inputs[0].spec.rank() && attrs.keepdims == 0; ++axis) {
    if (attrs.reduces(axis)) output = output.with_axis_at(axis);
  }
  return output;
}

// These compute what the kernels do, in 64 bits, though in another order.
bool sum_nests(detail::NestWriter& call) {
  const nests::Placed& x = call.inputs[0];
  const nests::Placed output = kept_output(call);
  const bool is_mean = call.op == &ops::mean;
  if (is_mean && x.spec.dtype() == i64) return false;
  const DType wide = is_float(x.spec.dtype()) ? f64 : i64;
  const nests::Placed total = call.temporary(output.spec.dense(wide, output.spec.shape()));
  {
    nests::NestBuilder nest = call.over(x.spec.shape());
    const int value = nest.cast(nest.load(x), wide);
    nest.reduce(total, ops::add, value, call.op == &ops::sum_squares ? value : -1);
  }
  nests::NestBuilder nest = call.over(output.spec.shape());
  int value = nest.load(total);
  if (is_mean) {
    const int64_t count = x.spec.numel() / output.spec.numel();
    value = nest.apply(ops::divide,
                       {nest.cast(value, f64), nest.number(static_cast<double>(count), f64)});
  }
  nest.store(output, nest.cast(value, output.spec.dtype()));
  return true;
}

bool sum_squares_nests(detail::NestWriter& call) {
  return is_float(call.inputs[0].spec.dtype()) && sum_nests(call);
}

bool variance_nests(detail::NestWriter& call) {
  const nests::Placed& x = call.inputs[0];
  if (!is_float(x.spec.dtype())) return false;
  const nests::Placed output = kept_output(call);
  const Spec wide = output.spec.dense(f64, output.spec.shape());
  const nests::Placed distances = call.temporary(wide);
  const nests::Placed squares = call.temporary(wide);
  {
    nests::NestBuilder nest = call.over(x.spec.shape());
    int distance = nest.cast(nest.load(x), f64);
    // The other op's input is centred already, so it can share the pass that centres it.
    if (call.op == &ops::variance) {
      const int centre = nest.cast(nest.load(x.viewed(wide.shape(), x.spec.strides())), f64);
      distance = nest.apply(ops::subtract, {distance, centre});
    }
    nest.reduce(distances, ops::add, distance);
    nest.reduce(squares, ops::add, distance, distance);
  }
  nests::NestBuilder nest = call.over(wide.shape());
  const int64_t elements = x.spec.numel() / wide.numel();
  const int count = nest.number(static_cast<double>(elements), f64);
  const int shift = nest.apply(ops::divide, {nest.load(distances), count});
  int value = nest.apply(ops::subtract, {nest.apply(ops::divide, {nest.load(squares), count}),
                                         nest.apply(ops::multiply, {shift, shift})});
  value = nest.apply(ops::maximum, {value, nest.number(0, f64)});
  if (call.op == &ops::inverse_deviation) {
    value = nest.apply(ops::add, {value, nest.number(call.attrs->as<DeviationAttrs>().eps, f64)});
    value = nest.apply(ops::divide, {nest.number(1, f64), nest.apply(ops::sqrt, {value})});
  }
  nest.store(output, nest.cast(value, output.spec.dtype()));
  return true;
}

bool extreme_nests(detail::NestWriter& call) {
  const nests::Placed& x = call.inputs[0];
  if (x.spec.dtype() != boolean && x.spec.dtype() < f32) return false;
  nests::NestBuilder nest = call.over(x.spec.shape());
  nest.reduce(kept_output(call), call.op == &ops::max ? ops::maximum : ops::minimum, nest.load(x));
  return true;
}

Tensor reduce(const Op& op, const Tensor& x, const Axes& axes, bool keepdims) {
  const ReduceAttrs attrs{axes.mask(op.name, x.spec()), keepdims ? 1 : 0};
  return apply(op, {x}, Attrs::of(attrs));
}

constexpr Op reduction(const char* name, ShapeRule shape, GradientRule gradient, Reads reads,
                       bool (*nests)(detail::NestWriter&) = nullptr) {
  return {.name = name,
          .attribute_names = "axis_mask keepdims eps:real",
          .shape = shape,
          .gradient = gradient,
          .reads = {reads},
          .batch =
              [](const detail::BatchCall& call) {
                Attrs attrs = call.attrs;
                attrs[0] *= 2;
                return apply(call.op, {call.inputs[0]}, attrs);
              },
          .nests = nests,
          .sample = {"vector", [](const Op& op, const TensorList& x) {
                       return reduce(op, x[0], {}, false);
                     }}};
}

Tensor index_of_extreme(const Op& op, const Tensor& x, std::optional<int> axis, bool keepdims) {
  if (axis) return reduce(op, x, *axis, keepdims);
  return reshape(reduce(op, flatten(x), 0, false), Shape::filled(keepdims ? x.rank() : 0, 1));
}

bool reduces_nothing(const char* op, const Tensor& x, const Axes& axes) {
  return reduced_count(x.spec(), {axes.mask(op, x.spec()), 0}) == 0;
}

}  // namespace

constinit const Op ops::sum = reduction("sum", sum_shape, sum_gradient, 0, sum_nests);
constinit const Op ops::mean = reduction("mean", statistic_shape, mean_gradient, 0, sum_nests);
constinit const Op ops::variance =
    reduction("variance", statistic_shape, variance_gradient, reads_input(0), variance_nests);
constinit const Op ops::inverse_deviation = reduction(
    "inverse_deviation", statistic_shape, inverse_deviation_gradient, reads_all, variance_nests);
constinit const Op ops::sum_squares = reduction(
    "sum_squares", [](const Signature& call) { return std::vector{reduced_spec(call, f64)}; },
    sum_squares_gradient, reads_input(0), sum_squares_nests);
constinit const Op ops::max =
    reduction("max", extreme_shape<false>, extreme_gradient, reads_all, extreme_nests);
constinit const Op ops::min =
    reduction("min", extreme_shape<false>, extreme_gradient, reads_all, extreme_nests);
constinit const Op ops::argmax = reduction("argmax", extreme_shape<true>, nullptr, 0);
constinit const Op ops::argmin = reduction("argmin", extreme_shape<true>, nullptr, 0);

int64_t Axes::mask(const char* op, const Spec& x) const {
  if (!listed_) return (int64_t{1} << x.rank()) - 1;
  int64_t mask = 0;
  for (const int64_t axis : *listed_) {
    const int64_t bit = int64_t{1} << resolve_axis(op, axis, x);
    if ((mask & bit) != 0)
      fail("{}: axes {} repeat an axis of {}; list each once", op, *listed_, x);
    mask |= bit;
  }
  return mask;
}

Tensor sum(const Tensor& x, const Axes& axes, bool keepdims) {
  return reduce(ops::sum, x, axes, keepdims);
}

Tensor mean(const Tensor& x, const Axes& axes, bool keepdims) {
  return reduce(ops::mean, x, axes, keepdims);
}

// The kernel works in f64 about each first element. That leaves an f64 input no digits to spare.
Tensor var(const Tensor& x, const Axes& axes, bool keepdims) {
  axes.mask("var", x.spec());
  return reduce(ops::variance, x.dtype() == f64 ? detail::roughly_centred(x, axes) : x, axes,
                keepdims);
}

Tensor detail::roughly_centred(const Tensor& x, const Axes& axes) {
  return x - mean(stop_gradient(x), axes, true);
}

Tensor detail::inverse_deviation(const Tensor& x, const Axes& axes, double eps) {
  const DeviationAttrs attrs{{axes.mask(ops::inverse_deviation.name, x.spec()), 1}, eps};
  return apply(ops::inverse_deviation, {x}, Attrs::of(attrs));
}

Tensor detail::sum_squares(const Tensor& x) { return reduce(ops::sum_squares, x, {}, false); }

// The shift cancels, so it is the largest value only to keep every power at 1 or below.
Tensor logsumexp(const Tensor& x, const Axes& axes, bool keepdims) {
  const DType dtype = float_result(x.dtype());
  if (reduces_nothing("logsumexp", x, axes)) return cast(sum(x, axes, keepdims), dtype) - HUGE_VAL;
  const Tensor largest = cast(max(stop_gradient(x), axes, true), compute_dtype(dtype));
  const Tensor shift = where(isfinite(largest), largest, 0);
  const Tensor logs = log(sum(exp(x - shift), axes, keepdims));
  return cast(logs + reshape(shift, logs.shape()), dtype);
}

Tensor max(const Tensor& x, const Axes& axes, bool keepdims) {
  return reduce(ops::max, x, axes, keepdims);
}

Tensor min(const Tensor& x, const Axes& axes, bool keepdims) {
  return reduce(ops::min, x, axes, keepdims);
}

Tensor any(const Tensor& x, const Axes& axes, bool keepdims) {
  if (reduces_nothing("any", x, axes)) return sum(x, axes, keepdims) != 0;
  return max(cast(x, boolean), axes, keepdims);
}

Tensor all(const Tensor& x, const Axes& axes, bool keepdims) {
  if (reduces_nothing("all", x, axes)) return sum(x, axes, keepdims) == 0;
  return min(cast(x, boolean), axes, keepdims);
}

Tensor argmax(const Tensor& x, std::optional<int> axis, bool keepdims) {
  return index_of_extreme(ops::argmax, x, axis, keepdims);
}

Tensor argmin(const Tensor& x, std::optional<int> axis, bool keepdims) {
  return index_of_extreme(ops::argmin, x, axis, keepdims);
}

Tensor sum_to_shape(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  if (broadcast_shapes(shape, x.shape()) != x.shape()) {
    fail("sum_to_shape: {} is not a broadcast of {}; from the right, each size must match or be 1",
         x.spec(), shape);
  }
  const int added = x.rank() - shape.size();
  Dims axes;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis < added || shape[axis - added] != x.shape()[axis]) axes.push_back(axis);
  }
  return reshape(sum(x, axes), shape);
}

OpList families::reductions() {
  return {&ops::sum,         &ops::mean, &ops::variance, &ops::inverse_deviation,
          &ops::sum_squares, &ops::max,  &ops::min,      &ops::argmax,
          &ops::argmin};
}

}  // namespace tandem
