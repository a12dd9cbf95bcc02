#include "tandem/ops/view.h"

#include "tandem/ops/internal/batching.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/internal/strides.h"
#include "tandem/runtime/scalar.h"

namespace tandem {

// From the innermost axis on, each new axis must divide a run of old axes that is evenly spaced.
std::optional<Strides> detail::reshaped_strides(const Spec& x, const Shape& shape) {
  Strides strides = Strides::filled(shape.size(), 0);
  if (x.numel() == 0) return strides;
  int old_axis = x.rank() - 1;
  int64_t run_size = 1;
  int64_t run_stride = 0;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    for (; run_size % shape[axis] != 0; --old_axis) {
      if (x.shape()[old_axis] == 1) continue;
      if (run_size == 1) run_stride = x.strides()[old_axis];
      if (x.strides()[old_axis] != run_stride * run_size) return std::nullopt;
      run_size *= x.shape()[old_axis];
    }
    strides[axis] = run_stride;
    run_stride *= shape[axis];
    run_size /= shape[axis];
  }
  return strides;
}

namespace {

using detail::reshaped_strides;
using detail::SliceAttrs;

View reshape_view(const Spec& x, const Attrs& attrs) {
  const std::optional<Strides> strides = reshaped_strides(x, attrs.dims());
  if (!strides) fail("reshape: {} is no view of {}; call td::reshape", attrs.dims(), x);
  return {Spec(x.dtype(), attrs.dims(), *strides, x.device())};
}

View transpose_view(const Spec& x, const Attrs& attrs) {
  Shape shape;
  Strides strides;
  for (const int64_t axis : attrs.words()) {
    shape.push_back(x.shape()[axis]);
    strides.push_back(x.strides()[axis]);
  }
  return {Spec(x.dtype(), shape, strides, x.device())};
}

View broadcast_view(const Spec& x, const Attrs& attrs) {
  const Shape shape = attrs.dims();
  const auto fits = [](int64_t size, int64_t wanted) { return size == 1 || size == wanted; };
  if (shape.size() < x.rank() ||
      !std::equal(x.shape().begin(), x.shape().end(), shape.end() - x.rank(), fits)) {
    fail("broadcast_to: cannot broadcast {} to {}; from the right, each size must match or be 1", x,
         shape);
  }
  return {Spec(x.dtype(), shape, broadcast_strides(x, shape.size()), x.device())};
}

View slice_view(const Spec& x, const Attrs& attrs) {
  const auto [axis, begin, length, step] = attrs.as<SliceAttrs>();
  Shape shape = x.shape();
  Strides strides = x.strides();
  shape[axis] = length;
  strides[axis] *= step;
  return {Spec(x.dtype(), shape, strides, x.device()), begin * x.strides()[axis]};
}

void transpose_gradient(GradientCall& call) {
  call.set(0, transpose(call.upstream(), detail::inverse_of(call.attrs().dims())));
}

Tensor transpose_batch(const detail::BatchCall& call) {
  Dims axes{0};
  for (const int64_t axis : call.attrs.words()) axes.push_back(axis + 1);
  return transpose(call.inputs[0], axes);
}

Tensor broadcast_batch(const detail::BatchCall& call) {
  return broadcast_to(detail::aligned(call, 0, call.output.rank()),
                      detail::with_batch(call.size, call.output.shape()));
}

void slice_gradient(GradientCall& call) {
  const auto attrs = call.attrs().as<SliceAttrs>();
  call.set_region(
      0, {static_cast<int>(attrs.axis), attrs.step, Scalar(attrs.begin).to_tensor(i64, "slice")},
      call.upstream());
}

}  // namespace

namespace ops {

constinit const Op reshape{
    .name = "reshape",
    .attribute_names = "shape:list",
    .view = reshape_view,
    .gradient =
        [](GradientCall& call) {
          call.set(0, tandem::reshape(call.upstream(), call.input_spec(0).shape()));
        },
    .reads = reads_nothing,
    .batch =
        [](const detail::BatchCall& call) {
          return tandem::reshape(call.inputs[0],
                                 detail::with_batch(call.size, call.output.shape()));
        },
    .sample = {"vector 1 n"}};

constinit const Op transpose{.name = "transpose",
                             .attribute_names = "axes:list",
                             .view = transpose_view,
                             .gradient = transpose_gradient,
                             .reads = reads_nothing,
                             .batch = transpose_batch,
                             .sample = {"vector 0"}};

constinit const Op broadcast_to{
    .name = "broadcast_to",
    .attribute_names = "shape:list",
    .view = broadcast_view,
    .gradient = [](GradientCall& call) { call.set(0, call.upstream()); },
    .reads = reads_nothing,
    .batch = broadcast_batch,
    .sample = {"vector 2 n"}};

constinit const Op slice{.name = "slice",
                         .attribute_names = "axis begin length step",
                         .view = slice_view,
                         .gradient = slice_gradient,
                         .reads = reads_nothing,
                         .batch = detail::batch_along_axis,
                         .sample = {"vector", [](const Op&, const TensorList& x) {
                                      return tandem::slice(x[0], 0, x[0].numel() / 2, x[0].numel());
                                    }}};

}  // namespace ops

Shape detail::resolved_shape(const Spec& x, const Shape& shape) {
  Shape resolved = shape;
  if (auto* open = std::ranges::find(resolved, -1); open != resolved.end()) {
    *open = 1;
    if (std::ranges::count(resolved, -1) != 0) {
      fail("reshape: {} has more than one -1; give all sizes but one", shape);
    }
    const int64_t known = Spec(x.dtype(), resolved).numel();
    if (known == 0) fail("reshape: the -1 in {} could be any size; give it a number", shape);
    *open = x.numel() / known;
  }
  if (resolved != x.shape() && Spec(x.dtype(), resolved).numel() != x.numel()) {
    fail("reshape: cannot fit the {} elements of {} in {}; the sizes must have that product",
         x.numel(), x, shape);
  }
  return resolved;
}

Tensor reshape(const Tensor& x, const Shape& shape) {
  const Shape resolved = detail::resolved_shape(x.spec(), shape);
  if (resolved == x.shape()) return x;
  return apply(ops::reshape, {reshaped_strides(x.spec(), resolved) ? x : contiguous(x)}, resolved);
}

Tensor flatten(const Tensor& x, int first_axis) {
  if (x.rank() == 0) return reshape(x, {1});
  first_axis = resolve_axis("flatten", first_axis, x.spec());
  Shape shape = x.shape();
  while (shape.size() > first_axis + 1) {
    shape[first_axis] *= shape.back();
    shape.erase(shape.size() - 1);
  }
  return reshape(x, shape);
}

Tensor expand_dims(const Tensor& x, int axis) {
  Shape shape = x.shape();
  shape.insert(resolve_axis("expand_dims", axis, x.spec(), 1), 1);
  return reshape(x, shape);
}

Tensor squeeze(const Tensor& x, int axis) {
  axis = resolve_axis("squeeze", axis, x.spec());
  if (x.shape()[axis] != 1) {
    fail("squeeze: axis {} of {} is not of size 1; slice or reduce it first", axis, x.spec());
  }
  Shape shape = x.shape();
  shape.erase(axis);
  return reshape(x, shape);
}

Tensor transpose(const Tensor& x, const Dims& axes) {
  Dims resolved;
  for (const int64_t axis : axes) resolved.push_back(resolve_axis("transpose", axis, x.spec()));
  if (!std::ranges::is_permutation(resolved, all_axes(x.rank()))) {
    fail("transpose: {} is no order for {}; list each axis once", axes, x.spec());
  }
  return apply(ops::transpose, {x}, resolved);
}

Tensor transpose(const Tensor& x) {
  Dims axes = all_axes(x.rank());
  std::ranges::reverse(axes);
  return apply(ops::transpose, {x}, axes);
}

Tensor swapaxes(const Tensor& x, int a, int b) {
  Dims axes = all_axes(x.rank());
  std::swap(axes[resolve_axis("swapaxes", a, x.spec())],
            axes[resolve_axis("swapaxes", b, x.spec())]);
  return apply(ops::transpose, {x}, axes);
}

Tensor broadcast_to(const Tensor& x, const Shape& shape) {
  return x.shape() == shape ? x : apply(ops::broadcast_to, {x}, shape);
}

Tensor slice(const Tensor& x, int axis, int64_t begin, int64_t end, int64_t step) {
  axis = resolve_axis("slice", axis, x.spec());
  if (step < 1) fail("slice: the step is {}; use 1 or more, or td::take to reverse", step);
  const int64_t size = x.shape()[axis];
  begin = std::clamp<int64_t>(begin < 0 ? begin + size : begin, 0, size);
  end = std::clamp<int64_t>(end < 0 ? end + size : end, begin, size);
  const int64_t length = end == begin ? 0 : ((end - begin - 1) / step) + 1;
  return apply(ops::slice, {x}, Attrs::of(SliceAttrs{axis, begin, length, length > 1 ? step : 1}));
}

std::vector<Tensor> split(const Tensor& x, int64_t parts, int axis) {
  const int64_t size = x.shape()[resolve_axis("split", axis, x.spec())];
  constexpr int64_t most_parts = int64_t{1} << 24;
  if (parts > most_parts) fail("split: got {} parts; use at most {}", parts, most_parts);
  if (parts < 1 || size % parts != 0) {
    fail("split: axis {} of {} does not divide into {} equal parts; use split_sizes", axis,
         x.spec(), parts);
  }
  return split_sizes(x, std::vector<int64_t>(parts, size / parts), axis);
}

std::vector<Tensor> split_sizes(const Tensor& x, const std::vector<int64_t>& sizes, int axis) {
  const int64_t size = x.shape()[resolve_axis("split_sizes", axis, x.spec())];
  std::vector<Tensor> pieces;
  int64_t begin = 0;
  for (const int64_t length : sizes) {
    if (length < 0 || length > size - begin) break;
    pieces.push_back(slice(x, axis, begin, begin + length));
    begin += length;
  }
  if (pieces.size() != sizes.size() || begin != size) {
    fail(
        "split_sizes: the sizes do not cover axis {} of {}; they must be 0 or more and add up to "
        "{}",
        axis, x.spec(), size);
  }
  return pieces;
}

OpList families::views() {
  return {&ops::reshape, &ops::transpose, &ops::broadcast_to, &ops::slice};
}

}  // namespace tandem
