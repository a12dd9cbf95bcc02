#include "tandem/ops/reduce.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/math.h"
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

void extreme_gradient(GradientCall& call) {
  const Tensor& x = call.input(0);
  const Tensor best = with_reduced_axes(call, call.output());
  const Tensor winners = cast(logical_or(x == best, isnan(x)), x.dtype());
  const Tensor share =
      with_reduced_axes(call, call.upstream()) / sum_to_shape(winners, best.shape());
  call.set(0, winners * share);
}

constexpr Op reduction(const char* name, ShapeRule shape, GradientRule gradient, Reads reads) {
  return {.name = name,
          .attribute_names = "axis_mask keepdims",
          .shape = shape,
          .gradient = gradient,
          .reads = {reads}};
}

Tensor reduce(const Op& op, const Tensor& x, const Axes& axes, bool keepdims) {
  const ReduceAttrs attrs{axes.mask(op.name, x.spec()), keepdims ? 1 : 0};
  return apply(op, {detail::widened(x)}, Attrs::of(attrs));
}

Tensor index_of_extreme(const Op& op, const Tensor& x, std::optional<int> axis, bool keepdims) {
  if (axis) return reduce(op, x, *axis, keepdims);
  return reshape(reduce(op, flatten(x), 0, false), Shape::filled(keepdims ? x.rank() : 0, 1));
}

DType float_result(const Tensor& x) { return is_float(x.dtype()) ? x.dtype() : f32; }

}  // namespace

constinit const Op ops::sum = reduction(
    "sum",
    [](const Signature& call) { return std::vector{reduced_spec(call, call.inputs[0].dtype())}; },
    sum_gradient, 0);
constinit const Op ops::max = reduction("max", extreme_shape<false>, extreme_gradient, reads_all);
constinit const Op ops::min = reduction("min", extreme_shape<false>, extreme_gradient, reads_all);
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
  if (!is_float(x.dtype())) return reduce(ops::sum, cast(x, i64), axes, keepdims);
  return cast(reduce(ops::sum, x, axes, keepdims), x.dtype());
}

Tensor mean(const Tensor& x, const Axes& axes, bool keepdims) {
  const int64_t count = reduced_count(x.spec(), {axes.mask("mean", x.spec()), 0});
  return cast(sum(detail::widened(x), axes, keepdims) / count, float_result(x));
}

Tensor var(const Tensor& x, const Axes& axes, bool keepdims) {
  axes.mask("var", x.spec());
  const Tensor wide = detail::widened(x);
  return cast(mean(square(wide - mean(wide, axes, true)), axes, keepdims), float_result(x));
}

Tensor logsumexp(const Tensor& x, const Axes& axes, bool keepdims) {
  axes.mask("logsumexp", x.spec());
  const Tensor wide = cast(x, compute_dtype(float_result(x)));
  const Tensor largest = max(stop_gradient(wide), axes, true);
  const Tensor shift = where(isfinite(largest), largest, 0);
  const Tensor logs = log(sum(exp(wide - shift), axes, keepdims));
  return cast(logs + reshape(shift, logs.shape()), float_result(x));
}

Tensor max(const Tensor& x, const Axes& axes, bool keepdims) {
  return cast(reduce(ops::max, x, axes, keepdims), x.dtype());
}

Tensor min(const Tensor& x, const Axes& axes, bool keepdims) {
  return cast(reduce(ops::min, x, axes, keepdims), x.dtype());
}

Tensor any(const Tensor& x, const Axes& axes, bool keepdims) {
  axes.mask("any", x.spec());
  return sum(cast(x, boolean), axes, keepdims) > 0;
}

Tensor all(const Tensor& x, const Axes& axes, bool keepdims) {
  axes.mask("all", x.spec());
  return sum(logical_not(x), axes, keepdims) == 0;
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

}  // namespace tandem
