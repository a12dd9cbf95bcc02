#include "tandem/ops/index.h"

#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/batching.h"
#include "tandem/ops/internal/masks.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/nests/writer.h"
#include "tandem/ops/sequence.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/scopes.h"

namespace tandem {
namespace {

using Reader = IndexRange::Reader;

const char* name_of(Reader reader) {
  constexpr std::array names{"gather",    "take",      "scatter_add", "cross_entropy", "one_hot",
                             "embedding", "attention", "categorical", "recurrence"};
  return names[static_cast<size_t>(reader)];
}

// Checked indices with the sizes of `x` on every axis but `axis`.
Tensor full_indices(Reader reader, const Tensor& x, const Tensor& indices, int axis) {
  Shape shape = x.shape();
  if (indices.rank() == x.rank()) shape[axis] = indices.shape()[axis];
  if (indices.rank() != x.rank() || broadcast_shapes(indices.shape(), shape) != shape) {
    fail(
        "{}: indices {} do not suit {} along axis {}; they need its rank, and its size or 1 on "
        "the other axes",
        name_of(reader), indices.spec(), x.spec(), axis);
  }
  return broadcast_to(detail::checked_indices(indices, {reader, x.shape()[axis]}), shape);
}

Tensor add_at(const Tensor& x, const Tensor& positions, const Tensor& values, int64_t axis) {
  const Tensor addends = broadcast_to(detail::widened(values), positions.shape());
  return cast(apply(ops::scatter_add, {detail::widened(x), positions, addends}, {axis}), x.dtype());
}

Tensor take_slices(Reader reader, const Tensor& x, const Tensor& indices, int axis) {
  Shape along_axis = Shape::filled(x.rank(), 1);
  along_axis[axis] = indices.numel();
  Shape shape = x.shape();
  shape.erase(axis);
  for (int i = 0; i < indices.rank(); ++i) shape.insert(axis + i, indices.shape()[i]);
  const Tensor positions = full_indices(reader, x, reshape(indices, along_axis), axis);
  return reshape(apply(ops::gather, {x, positions}, {axis}), shape);
}

std::vector<Spec> gather_shape(const Signature& call) {
  return {Spec(call.inputs[0].dtype(), call.inputs[1].shape(), call.inputs[0].device())};
}

void gather_gradient(GradientCall& call) {
  const Spec x = call.input_spec(0);
  const Tensor zero = Scalar(0).to_tensor(x.dtype(), "gather").to(x.device());
  call.set(0,
           add_at(broadcast_to(zero, x.shape()), call.input(1), call.upstream(), call.attrs()[0]));
}

void scatter_add_gradient(GradientCall& call) {
  call.set(0, call.upstream());
  call.give(2, [&] { return apply(ops::gather, {call.upstream(), call.input(1)}, call.attrs()); });
}

// Both ops give their last input's spec, with `length` items along the axis.
std::vector<Spec> with_length(const Signature& call) {
  const Spec& x = call.inputs.back();
  Shape shape = x.shape();
  shape[call.attrs.as<SliceAtAttrs>().axis] = call.attrs.as<SliceAtAttrs>().length;
  return {x.dense(x.dtype(), shape)};
}

void slice_at_gradient(GradientCall& call) {
  const auto attrs = call.attrs().as<SliceAtAttrs>();
  call.set_region(1, {static_cast<int>(attrs.axis), attrs.step, call.input(0)}, call.upstream());
}

void sum_slices_gradient(GradientCall& call) {
  const auto attrs = call.attrs().as<SliceAtAttrs>();
  for (int i = 1; i < call.input_count(); ++i) {
    call.give(i, [&] {
      const SliceAtAttrs piece{attrs.axis, attrs.step, call.input_spec(i).shape()[attrs.axis]};
      const Tensor begin = reshape(slice(call.input(0), 0, i - 1, i), {});
      return apply(ops::slice_at, {begin, call.upstream()}, Attrs::of(piece));
    });
  }
}

// Both need offsets that are known.
nests::Placed slice_of(const nests::Placed& whole, const detail::NestWriter& call, int piece,
                       const Spec& like) {
  const auto attrs = call.attrs->as<SliceAtAttrs>();
  const Tensor& begins = *call.inputs[0].constant;
  const int64_t at = begins.numel() == 1 ? 0 : piece * begins.strides()[0];
  return whole.sliced(attrs.axis, static_cast<const int64_t*>(begins.data())[at],
                      like.shape()[attrs.axis], attrs.step);
}

bool slice_at_nests(detail::NestWriter& call) {
  if (call.inputs[0].constant == nullptr) return false;
  call.copy(slice_of(call.inputs[1], call, 0, call.outputs[0].spec), call.outputs[0]);
  return true;
}

bool sum_slices_nests(detail::NestWriter& call) {
  if (call.inputs[0].constant == nullptr) return false;
  const nests::Placed& output = call.outputs[0];
  call.copy({.spec = Spec(output.spec.dtype(), {}), .number = 0}, output);
  for (int i = 1; i < std::ssize(call.inputs); ++i) {
    const nests::Placed total = slice_of(output, call, i - 1, call.inputs[i].spec);
    nests::NestBuilder nest = call.over(total.spec.shape());
    nest.store(total, nest.apply(ops::add, {nest.load(total), nest.load(call.inputs[i])}));
  }
  return true;
}

// Offsets that vary have no rule.
Tensor slices_batch(const detail::BatchCall& call) {
  if (call.varies[0]) return {};
  TensorList operands{call.inputs[0]};
  for (size_t i = 1; i < call.inputs.size(); ++i) operands.push_back(detail::stacked(call, i));
  Attrs attrs = call.attrs;
  ++attrs[0];
  return detail::apply_to(call.op, operands, attrs);
}

constexpr Op at_offsets(const char* name, GradientRule gradient,
                        bool (*nests)(detail::NestWriter&)) {
  return {.name = name,
          .attribute_names = "axis step length",
          .shape = with_length,
          .gradient = gradient,
          .reads = {0, reads_input(0), reads_input(0)},
          .batch = slices_batch,
          .nests = nests,
          .sample = {"zero vector 0 1 n"}};
}

}  // namespace

constinit const Op ops::check_indices{
    .name = "check_indices",
    .attribute_names = "reader size",
    .shape = [](const Signature& call) { return std::vector{call.inputs[0]}; },
    .may_fail = true,
    .batch = detail::batch_rows,
    .sample = {"indices 0 n"}};

constinit const Op ops::gather{.name = "gather",
                               .attribute_names = "axis",
                               .shape = gather_shape,
                               .gradient = gather_gradient,
                               .reads = {reads_input(1)},
                               .batch = detail::batch_along_axis,
                               .sample = {"vector indices 0"}};

constinit const Op ops::scatter_add{
    .name = "scatter_add",
    .attribute_names = "axis",
    .shape = [](const Signature& call) { return std::vector{call.inputs[0].dense()}; },
    .gradient = scatter_add_gradient,
    .reads = {0, 0, reads_input(1)},
    .batch = detail::batch_along_axis,
    .sample = {"vector indices vector 0"}};

constinit const Op ops::slice_at = at_offsets("slice_at", slice_at_gradient, slice_at_nests);
constinit const Op ops::sum_slices =
    at_offsets("sum_slices", sum_slices_gradient, sum_slices_nests);

void IndexRange::refuse(int64_t index, int64_t position) const {
  if (reader == Reader::attention) {
    fail("{}: the integer mask holds {} at position {}; use 0 and 1, or floats for a bias",
         name_of(reader), index, position);
  }
  if (reader == Reader::categorical) {
    fail(
        "{}: row {} of the logits holds NaN or inf, or only -inf; give each row a finite largest "
        "value",
        name_of(reader), position);
  }
  if (reader == Reader::sequence_length) {
    fail("{}: sample {} has the length {}; use 0 to {}, the number of steps", name_of(reader),
         position, index, size - 1);
  }
  const bool is_label = reader == Reader::cross_entropy || reader == Reader::one_hot;
  fail("{}: {} {} at position {} is out of range for {} {}; use {} to {}{}", name_of(reader),
       is_label ? "label" : "index", index, position, size, is_label ? "classes" : "items",
       lowest(), size - 1, reader == Reader::cross_entropy ? ", or -100 to leave a row out" : "");
}

Tensor detail::checked_indices(const Tensor& indices, const IndexRange& range) {
  if (!is_integer(indices.dtype())) {
    fail("{}: the indices are {}, but must be integers; cast them to i64{}", name_of(range.reader),
         indices.spec(), indices.dtype() == boolean ? ", or pick by a mask with x[mask]" : "");
  }
  return apply(ops::check_indices, {contiguous(cast(indices, i64))}, Attrs::of(range));
}

Tensor gather(const Tensor& x, const Tensor& indices, int axis) {
  axis = resolve_axis("gather", axis, x.spec());
  return apply(ops::gather, {x, full_indices(Reader::gather, x, indices, axis)}, {axis});
}

Tensor take(const Tensor& x, const Tensor& indices, int axis) {
  return take_slices(Reader::take, x, indices, resolve_axis("take", axis, x.spec()));
}

Tensor Tensor::operator[](int64_t index) const {
  if (rank() == 0) fail("index: {} has no axis; read it with item()", spec());
  const int64_t count = shape()[0];
  if (index < -count || index >= count)
    fail("index: {} is out of range for {}; use {} to {}", index, spec(), -count, count - 1);
  index += index < 0 ? count : 0;
  return squeeze(slice(*this, 0, index, index + 1), 0);
}

Tensor detail::true_places(const Tensor& flags) {
  const DeviceScope beside(flags.device());
  const auto count = specialize(sum(flags)).item<int64_t>();
  if (count == 0) return zeros({0}, i64);
  // The place of the nth is the number of places with at most n up to there.
  const Tensor runs = scatter_add(zeros({count + 1}, i64), cumsum(flags, 0), ones({}, i64), 0);
  return cumsum(slice(runs, 0, 0, count), 0);
}

Tensor Tensor::operator[](const Tensor& indices) const {
  if (indices.dtype() != boolean) return take(*this, indices, 0);
  if (indices.rank() > rank() ||
      !std::equal(indices.shape().begin(), indices.shape().end(), shape().begin()))
    fail("index: the mask {} does not suit {}; give it the first axes' sizes", indices.spec(),
         spec());
  Shape items{indices.numel()};
  for (int axis = indices.rank(); axis < rank(); ++axis) items.push_back(size(axis));
  return take(reshape(*this, items), detail::true_places(flatten(indices)), 0);
}

Tensor embedding(const Tensor& ids, const Tensor& table) {
  return take_slices(Reader::embedding, table, ids, resolve_axis("embedding", 0, table.spec()));
}

Tensor one_hot(const Tensor& labels, int64_t classes, DType dtype) {
  if (classes < 1) fail("one_hot: got {} classes; use 1 or more", classes);
  const Tensor checked = detail::checked_indices(labels, {Reader::one_hot, classes});
  const DeviceScope beside(labels.device());
  return cast(expand_dims(checked, -1) == arange(classes), dtype);
}

Tensor scatter_add(const Tensor& x, const Tensor& indices, const Tensor& values, int axis) {
  axis = resolve_axis("scatter_add", axis, x.spec());
  detail::require_same_dtype("scatter_add", x.spec(), values.spec());
  const Tensor positions = full_indices(Reader::scatter_add, x, indices, axis);
  if (broadcast_shapes(values.shape(), positions.shape()) != positions.shape()) {
    fail("scatter_add: values {} do not suit indices {}; they must broadcast to {}", values.spec(),
         indices.spec(), positions.shape());
  }
  return add_at(x, positions, values, axis);
}

Tensor slice_at(const Tensor& x, int axis, const Tensor& begin, int64_t length) {
  axis = resolve_axis("slice_at", axis, x.spec());
  return apply(ops::slice_at, {detail::checked_slice_offset(begin, length, x.shape()[axis]), x},
               Attrs::of(SliceAtAttrs{axis, 1, length}));
}

Tensor detail::sum_slices(TensorSpan begins, TensorSpan pieces, int axis, int64_t step,
                          int64_t size) {
  TensorList operands{stack(begins)};
  for (const Tensor& piece : pieces) operands.push_back(widened(piece));
  const PoolVector<TensorRef> inputs(operands.begin(), operands.end());
  return cast(apply(ops::sum_slices, inputs, Attrs::of(SliceAtAttrs{axis, step, size})),
              pieces[0].dtype());
}

OpList families::indexing() {
  return {&ops::check_indices, &ops::gather, &ops::scatter_add, &ops::slice_at, &ops::sum_slices};
}

}  // namespace tandem
