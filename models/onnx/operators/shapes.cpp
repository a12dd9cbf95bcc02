// Operators that make tensors, or give them another shape.
#include <cmath>

#include "tandem/models/onnx/internal/operator.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/strides.h"
#include "tandem/ops/join.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::onnx_format {
namespace {

Tensor constant(const Call& c) {
  if (const auto* real = c.find<double>("value_float")) return cast(tensor(*real), f32);
  if (const auto* reals = c.find<std::vector<double>>("value_floats"))
    return cast(tensor(*reals), f32);
  if (const auto* integer = c.find<int64_t>("value_int")) return tensor(*integer);
  if (const auto* integers = c.find<Integers>("value_ints")) return tensor(*integers);
  return c.get<Tensor>("value");
}

Tensor filled(const Call& c) {
  const Tensor value = reshape(c.get<Tensor>("value", tensor(0.F)), {});
  return broadcast_to(value, c[0].to_vector<int64_t>());
}

Tensor range(const Call& c) {
  if (!is_float(c[0].dtype())) {
    return cast(arange(c[0].item<int64_t>(), c[1].item<int64_t>(), c[2].item<int64_t>()),
                c[0].dtype());
  }
  const auto begin = c[0].item<double>();
  const auto step = c[2].item<double>();
  const double count = std::ceil((c[1].item<double>() - begin) / step);
  if (!(std::abs(count) < 0x1p56)) fail("it would have {} elements", count);
  const Tensor steps = cast(arange(static_cast<int64_t>(count)), f64);
  return cast(multiply_add(steps, step, begin), c[0].dtype());
}

Tensor shape_of(const Call& c) {
  const DeviceScope on_host(cpu());
  const Shape& shape = c[0].shape();
  return slice(tensor(Integers(shape.begin(), shape.end())), 0, c.get<int64_t>("start", 0),
               c.get<int64_t>("end", max_rank));
}

// If it must copy, the axis that is innermost in memory stays so, with those that it merges with.
// So an image whose channels or pixels are shuffled keeps its channels together.
Tensor reshape_in_order(const Tensor& x, const Shape& wanted) {
  const Shape shape = detail::resolved_shape(x.spec(), wanted);
  const auto inner = static_cast<int>(std::ranges::find(x.strides(), 1) - x.strides().begin());
  if (inner == x.rank() || detail::reshaped_strides(x.spec(), shape)) return reshape(x, shape);
  const auto starts_an_axis = [&](int axis) {
    const int64_t before = merged(x.shape(), 0, axis)[0];
    int64_t items = 1;
    for (const auto* size = shape.begin(); items < before; ++size) items *= *size;
    return items == before;
  };
  int begin = inner;
  int end = inner + 1;
  while (!starts_an_axis(begin)) --begin;
  while (!starts_an_axis(end)) ++end;
  Dims order = all_axes(x.rank());
  std::rotate(order.begin() + begin, order.begin() + end, order.end());
  const Spec copy = Spec::in_order(x.dtype(), x.shape(), order);
  return reshape(detail::reshaped_strides(copy, shape) ? with_memory_order(x, order) : x, shape);
}

Tensor reshaped(const Call& c) {
  Shape shape = c[1].to_vector<int64_t>();
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0 && !c.flag("allowzero")) shape[axis] = c[0].size(axis);
  }
  // Beside an empty axis, a -1 takes what the other axes leave.
  if (auto* open = std::ranges::find(shape, -1);
      open != shape.end() && c[0].numel() == 0 && std::ranges::count(shape, 0) != 0) {
    const auto filled_size = [](Shape sizes) {
      for (int64_t& size : sizes) size = size == 0 || size == -1 ? 1 : size;
      return Spec(u8, sizes).numel();
    };
    *open = part_size(filled_size(c[0].shape()), filled_size(shape));
  }
  return reshape_in_order(c[0], shape);
}

Tensor flattened(const Call& c) {
  const int rank = c[0].rank();
  const int axis = c.get<int64_t>("axis", 1) == rank ? rank : c.axis(1);
  return reshape(c[0], merged(merged(c[0].shape(), axis, rank), 0, axis));
}

Tensor squeezed(const Call& c) {
  const Integers listed = c.list("axes", 1);
  const bool takes_all = listed.empty() && !c.has(1);
  std::set<int> axes;
  for (const int64_t axis : listed) axes.insert(resolve_axis("Squeeze", axis, c[0].spec()));
  Tensor x = c[0];
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    if (takes_all ? x.size(axis) == 1 : axes.contains(axis)) x = squeeze(x, axis);
  }
  return x;
}

Tensor unsqueezed(const Call& c) {
  const Dims listed = c.list("axes", 1);
  std::set<int> axes;
  for (const int64_t axis : listed)
    axes.insert(resolve_axis("Unsqueeze", axis, c[0].spec(), listed.size()));
  Shape shape = c[0].shape();
  if (std::ssize(axes) != listed.size()) fail("the axes {} repeat", listed);
  for (const int axis : axes) shape.insert(axis, 1);
  return reshape(c[0], shape);
}

Tensor expanded(const Call& c) {
  const Shape wanted = c[1].to_vector<int64_t>();
  return broadcast_to(c[0], broadcast_shapes(c[0].shape(), wanted).value_or(wanted));
}

Tensor tiled(const Call& c) {
  const Dims repeats = c[1].to_vector<int64_t>();
  Tensor x = c[0];
  if (repeats.size() != x.rank()) fail("the repeats {} do not suit {}", repeats, x.spec());
  for (int axis = 0; axis < repeats.size(); ++axis) {
    if (repeats[axis] == 1) continue;
    Shape shape = x.shape();
    shape.insert(axis, repeats[axis]);
    const Tensor copies = broadcast_to(expand_dims(x, axis), shape);
    x = reshape(copies, merged(shape, axis, axis + 2));
  }
  return x;
}

Outputs pieces(const Call& c) {
  const int axis = c.axis(0);
  Integers sizes = c.list("split", 1);
  const bool is_even = sizes.empty();
  const int64_t parts = std::ssize(c.node.outputs);
  for (int64_t left = c[0].size(axis); is_even && std::ssize(sizes) < parts; left -= sizes.back())
    sizes.push_back(std::min(left, (c[0].size(axis) + parts - 1) / parts));
  return {split_sizes(c[0], sizes, axis)};
}

Tensor depth_to_space(const Call& c) {
  const auto block = c.get<int64_t>("blocksize");
  const Tensor& x = c[0];
  const int64_t batch = x.size(0), height = x.size(2), width = x.size(3);
  const int64_t depth = part_size(part_size(x.size(1), block), block);
  const Tensor blocks =
      c.get<std::string>("mode", "DCR") == "DCR"
          ? transpose(reshape(x, {batch, block, block, depth, height, width}), {0, 3, 4, 1, 5, 2})
          : transpose(reshape(x, {batch, depth, block, block, height, width}), {0, 1, 4, 2, 5, 3});
  return reshape_in_order(blocks, merged(merged(blocks.shape(), 4, 6), 2, 4));
}

Tensor space_to_depth(const Call& c) {
  const auto block = c.get<int64_t>("blocksize");
  const Tensor& x = c[0];
  const Tensor split = reshape(x, {x.size(0), x.size(1), part_size(x.size(2), block), block,
                                   part_size(x.size(3), block), block});
  const Tensor blocks =
      transpose(split, c.get<std::string>("mode", "DCR") == "DCR" ? Dims{0, 3, 5, 1, 2, 4}
                                                                  : Dims{0, 1, 3, 5, 2, 4});
  return reshape_in_order(blocks, merged(blocks.shape(), 1, 4));
}

Tensor eye_like(const Call& c) {
  if (c[0].rank() != 2) fail("got {}, but needs a matrix", c[0].spec());
  return eye(c[0].size(0), c[0].size(1), c.get<int64_t>("k", 0), c.dtype("dtype", c[0].dtype()));
}

}  // namespace

Shape merged(const Shape& shape, int begin, int end) {
  Shape result(std::span(shape.begin(), begin));
  result.push_back(Spec(f32, Shape(std::span(shape.begin() + begin, end - begin))).numel());
  for (int axis = end; axis < shape.size(); ++axis) result.push_back(shape[axis]);
  return result;
}

Dims axes_from(int first, const Tensor& x) {
  Dims axes;
  for (int axis = first; axis < x.rank(); ++axis) axes.push_back(axis);
  return axes;
}

Tensor with_axis_moved(const Tensor& x, int from, int to) {
  Dims order;
  for (int axis = 0, next = 0; axis < x.rank(); ++axis) {
    if (axis != to && next == from) ++next;
    order.push_back(axis == to ? from : next++);
  }
  return transpose(x, order);
}

Tensor along_axis(const Tensor& x, int axis, int rank) {
  Shape shape = Shape::filled(rank, 1);
  shape[axis] = x.numel();
  return reshape(x, shape);
}

int64_t part_size(int64_t total, int64_t parts) {
  if (parts < 1 || total % parts != 0) fail("{} items do not make {} equal parts", total, parts);
  return total / parts;
}

std::vector<Operator> shape_operators() {
  return {
      {"Constant", 1, "value value_float value_floats value_int value_ints", constant},
      {"ConstantOfShape", 9, "value", filled, 0},
      {"Range", 11, "stash_type", range, 0},
      {"Shape", 1, "start end", shape_of},
      {"Size", 1, "", [](const Call& c) { return Scalar(c[0].numel()).to_tensor(i64, "Size"); }},
      {"Reshape", 5, "allowzero", reshaped, 1},
      {"Flatten", 1, "axis", flattened},
      {"Squeeze", 1, "axes", squeezed, 1},
      {"Unsqueeze", 1, "axes", unsqueezed, 1},
      {"Transpose", 1, "perm",
       [](const Call& c) {
         const auto* order = c.find<Integers>("perm");
         return order != nullptr ? transpose(c[0], *order) : transpose(c[0]);
       }},
      {"Expand", 8, "", expanded, 1},
      {"Tile", 6, "", tiled, 1},
      {"Concat", 4, "axis",
       [](const Call& c) {
         return concat(TensorList(c.inputs.begin(), c.inputs.end()), c.axis(std::nullopt));
       }},
      {"Split", 2, "axis split num_outputs", pieces, 1, Operator::any},
      {"DepthToSpace", 1, "blocksize mode=DCR|CRD", depth_to_space},
      {"SpaceToDepth", 1, "blocksize mode=DCR|CRD", space_to_depth},
      {"EyeLike", 9, "k dtype=1|2|3|6|7|9|10|11|16", eye_like},
  };
}

}  // namespace tandem::onnx_format
