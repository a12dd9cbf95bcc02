// Operators that pick elements by position.
#include "tandem/models/onnx/internal/operator.h"
#include "tandem/ops/algebra/matrix.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/index.h"
#include "tandem/ops/internal/strides.h"
#include "tandem/ops/join.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::onnx_format {
namespace {

Tensor slice_axis(const Tensor& x, int axis, int64_t begin, int64_t end, int64_t step) {
  if (step >= 0) return slice(x, axis, begin, end, step);
  const int64_t size = x.size(axis);
  if (size == 0) return x;
  begin = std::clamp<int64_t>(begin < 0 ? begin + size : begin, 0, size - 1);
  end = std::clamp<int64_t>(end < 0 ? end + size : end, -1, size - 1);
  return take(x, arange(begin, end, std::max(step, -size)), axis);
}

Tensor sliced(const Call& c) {
  const Integers starts = c.list("starts", 1);
  const Integers ends = c.list("ends", 2);
  const Integers axes = c.list("axes", 3);
  const Integers steps = c.list("steps", 4);
  for (const Integers* list : {&ends, &axes, &steps}) {
    if (list->size() != starts.size() && (list == &ends || !list->empty()))
      fail("its starts, ends, axes and steps differ in length");
  }
  Tensor x = c[0];
  for (int i = 0; i < std::ssize(starts); ++i) {
    const int axis = resolve_axis("Slice", axes.empty() ? i : axes[i], x.spec());
    x = slice_axis(x, axis, starts[i], ends[i], steps.empty() ? 1 : steps[i]);
  }
  return x;
}

// One constant index, as in `q, k, v = x`, gives a view.
Tensor gathered(const Call& c) {
  const int axis = c.axis(0);
  if (c.sources[1].is_constant && c[1].rank() == 0 && is_integer(c[1].dtype())) {
    const int64_t size = c[0].size(axis);
    auto index = c[1].item<int64_t>();
    if (index < 0) index += size;
    if (index >= 0 && index < size) return squeeze(slice(c[0], axis, index, index + 1), axis);
  }
  return take(c[0], c[1], axis);
}

// The indices may be shorter than the data on any axis.
Tensor gathered_elements(const Call& c) {
  const int axis = c.axis(0);
  Tensor x = c[0];
  for (int other = 0; other < x.rank(); ++other) {
    if (other == axis) continue;
    if (c[1].size(other) > x.size(other)) fail("{} is larger than {}", c[1].spec(), x.spec());
    x = slice(x, other, 0, c[1].size(other));
  }
  return gather(x, c[1], axis);
}

// The first `batch_dims` axes of both inputs pair up.
Tensor gathered_rows(const Call& c) {
  const Tensor& x = c[0];
  const auto shared = c.get<int64_t>("batch_dims", 0);
  if (shared < 0 || shared >= std::min(x.rank(), c[1].rank()) ||
      !std::equal(x.shape().begin(), x.shape().begin() + shared, c[1].shape().begin()))
    fail("the indices {} and {} share no {} axes", c[1].spec(), x.spec(), shared);
  Shape one_each = c[1].shape();
  one_each[one_each.size() - 1] = 1;
  TensorList columns;
  for (int axis = 0; axis < shared; ++axis)
    columns.push_back(broadcast_to(along_axis(arange(x.size(axis)), axis, c[1].rank()), one_each));
  columns.push_back(c[1]);
  const Tensor indices = shared == 0 ? c[1] : concat(columns, -1);
  const Tensor rows = row_numbers(x, indices);
  return take(reshape(x, merged(x.shape(), 0, static_cast<int>(indices.size(-1)))), rows);
}

// An index out of range sets nothing.
Tensor hot_values(const Call& c) {
  const auto depth = specialize(c[1]).item<int64_t>();
  const int axis = resolve_axis("OneHot", c.get<int64_t>("axis", -1), c[0].spec(), 1);
  const Tensor indices = expand_dims(cast(c[0], i64), axis);
  const Tensor wanted = c.opset < 11 ? indices : where(indices < 0, indices + depth, indices);
  const Tensor values = reshape(c[2], {2});
  return where(wanted == along_axis(arange(depth), axis, indices.rank()), values[1], values[0]);
}

Tensor reversed_sequences(const Call& c) {
  const Tensor& x = c[0];
  const int time = resolve_axis("time_axis", c.get<int64_t>("time_axis", 0), x.spec());
  const int batch = resolve_axis("batch_axis", c.get<int64_t>("batch_axis", 1), x.spec());
  if (time == batch || c[1].shape() != Shape{x.size(batch)})
    fail("the lengths {} do not suit {}", c[1].spec(), x.spec());
  const Tensor steps = along_axis(arange(x.size(time)), time, x.rank());
  const Tensor lengths = along_axis(c[1], batch, x.rank());
  return gather(x, where(steps < lengths, lengths - 1 - steps, steps), time);
}

// Where each place of a padded axis reads, in the modes that repeat the data.
Tensor padded_positions(const std::string& mode, int64_t size, int64_t before, int64_t after) {
  const Tensor places = arange(-before, size + after);
  if (mode == "edge" || size == 1) return clip(places, 0, size - 1);
  const int64_t period = mode == "wrap" ? size : 2 * (size - 1);
  const Tensor within = remainder(places, period);
  return where(within < size, within, period - within);
}

Tensor padded(const Call& c) {
  Tensor x = c[0];
  const Integers widths = c.list("pads", 1);
  const Dims axes = c.has(3) ? Dims(c[3].to_vector<int64_t>()) : all_axes(x.rank());
  if (std::ssize(widths) != 2 * int64_t{axes.size()}) fail("its pads do not suit {}", x.spec());
  const auto mode = c.get<std::string>("mode", "constant");
  const Scalar value = !c.has(2)
                           ? is_float(x.dtype()) ? Scalar(c.get<double>("value", 0)) : Scalar(0)
                       : is_float(x.dtype()) ? Scalar(c[2].item<double>())
                                             : Scalar(c[2].item<int64_t>());
  for (int i = 0; i < axes.size(); ++i) {
    const int axis = resolve_axis("Pad", axes[i], x.spec());
    const int64_t before = widths[i];
    const int64_t after = widths[i + axes.size()];
    // Only a constant can be cut off again, from the other end.
    const int64_t room = mode == "constant" ? std::max<int64_t>({before, after, 0}) : 0;
    if (std::max(before, after) > INT32_MAX || std::min(before, after) < -x.size(axis) - room)
      fail("the pads {} and {} do not suit {}", before, after, x.spec());
    const int64_t size = x.size(axis) + before + after;
    if (size < 0) fail("the pads {} and {} take more than {} has", before, after, x.spec());
    x = slice(x, axis, std::max<int64_t>(-before, 0),
              std::max<int64_t>(x.size(axis) + std::min<int64_t>(after, 0), 0));
    const int64_t first = std::clamp<int64_t>(before, 0, size);
    const int64_t last = size - first - x.size(axis);
    if (first + last == 0) continue;
    std::vector<std::pair<int64_t, int64_t>> added(x.rank());
    added[axis] = {first, last};
    x = mode == "constant"
            ? pad(x, added, value)
            : take_in_order(x, padded_positions(mode, x.size(axis), first, last), axis);
  }
  return x;
}

Tensor triangle(const Call& c) {
  const int64_t diagonal = c.has(1) ? c[1].item<int64_t>() : 0;
  return c.flag("upper", true) ? triu(c[0], diagonal) : tril(c[0], diagonal);
}

}  // namespace

Tensor take_in_order(const Tensor& x, const Tensor& indices, int axis) {
  const Dims order = x.spec().memory_order();
  const Dims inverse = detail::inverse_of(order);
  return transpose(take(transpose(x, order), indices, static_cast<int>(inverse[axis])), inverse);
}

Tensor row_numbers(const Tensor& x, const Tensor& indices) {
  if (indices.size(-1) > x.rank()) fail("the indices {} do not suit {}", indices.spec(), x.spec());
  if (indices.size(-1) == 0)
    return zeros(Shape(std::span(indices.shape().begin(), indices.rank() - 1)), i64);
  Tensor rows;
  for (int axis = 0; axis < indices.size(-1); ++axis) {
    // Taking checks each index, and counts a negative one from the end.
    const Tensor own = take(arange(x.size(axis)), squeeze(slice(indices, -1, axis, axis + 1), -1));
    rows = axis == 0 ? own : rows * x.size(axis) + own;
  }
  return rows;
}

std::vector<Operator> index_operators() {
  return {
      {"Slice", 1, "starts ends axes", sliced, 1},
      {"Gather", 1, "axis", gathered},
      {"GatherElements", 11, "axis", gathered_elements},
      {"GatherND", 11, "batch_dims", gathered_rows},
      {"OneHot", 9, "axis", hot_values},
      {"ReverseSequence", 10, "batch_axis time_axis", reversed_sequences},
      {"Pad", 2, "pads value mode=constant|reflect|edge|wrap", padded, 1},
      {"Trilu", 14, "upper", triangle, 1},
  };
}

}  // namespace tandem::onnx_format
