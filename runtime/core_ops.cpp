#include "tandem/runtime/core_ops.h"

#include "tandem/runtime/internal/batch_call.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

std::vector<Spec> cast_shape(const Signature& call) {
  return {call.inputs[0].dense(static_cast<DType>(call.attrs[0]), call.inputs[0].shape())};
}

std::vector<Spec> copy_shape(const Signature& call) {
  const Spec& x = call.inputs[0];
  return {Spec::in_order(x.dtype(), x.shape(), call.attrs.dims(), x.device())};
}

std::vector<Spec> slice_offset_shape(const Signature& call) {
  const Spec& begin = call.inputs[0];
  if (call.attrs[0] < 0 || call.attrs[0] > call.attrs[1]) {
    fail("slice_offset: a slice of length {} cannot lie in an axis of size {}; use 0 to {}",
         call.attrs[0], call.attrs[1], call.attrs[1]);
  }
  return {Spec(i64, begin.numel() == 1 ? Shape() : begin.shape(), begin.device())};
}

std::vector<Spec> assign_slice_shape(const Signature& call) {
  const Spec& target = call.inputs[0];
  const Spec& values = call.inputs[2];
  const int64_t axis = call.attrs[0];
  Shape widened = values.shape();
  if (values.rank() == target.rank()) widened[axis] = target.shape()[axis];
  if (widened != target.shape() || values.dtype() != target.dtype()) {
    fail(
        "assign_slice: values {} do not fit {} along axis {}; the dtype, the rank and every other "
        "size must match",
        values, target, axis);
  }
  return {target.dense()};
}

}  // namespace

namespace ops {

constinit const Op cast{.name = "cast",
                        .attribute_names = "to:dtype",
                        .shape = cast_shape,
                        .elementwise = true,
                        .gradient =
                            [](GradientCall& call) {
                              call.set(0,
                                       tandem::cast(call.upstream(), call.input_spec(0).dtype()));
                            },
                        .reads = reads_nothing,
                        .expression = "a",
                        .sample = {"vector f64"}};

constinit const Op copy{.name = "copy",
                        .attribute_names = "order:list",
                        .shape = copy_shape,
                        .elementwise = true,
                        .gradient = [](GradientCall& call) { call.set(0, call.upstream()); },
                        .reads = reads_nothing,
                        .batch = [](const detail::BatchCall& call) { return call.inputs[0]; },
                        .expression = "a",
                        .sample = {"vector 0"}};

constinit const Op transfer{
    .name = "transfer",
    .attribute_names = "to:device",
    .shape =
        [](const Signature& call) {
          return std::vector{call.inputs[0].on(Device::from_word(call.attrs[0]))};
        },
    .gradient = [](GradientCall& call) { call.set(0, call.upstream()); },
    .reads = reads_nothing,
    .sample = {"vector 0"}};

constinit const Op stop_gradient{.name = "stop_gradient",
                                 .view = [](const Spec& x, const Attrs&) { return View{x}; },
                                 .stops_gradient = true,
                                 .sample = {"vector"}};

constinit const Op slice_offset{.name = "slice_offset",
                                .attribute_names = "length size",
                                .shape = slice_offset_shape,
                                .may_fail = true,
                                .sample = {"zero 1 n"}};

constinit const Op assign_slice{.name = "assign_slice",
                                .attribute_names = "axis",
                                .shape = assign_slice_shape,
                                .stops_gradient = true,
                                .sample = {"vector zero one 0"}};

}  // namespace ops

Tensor cast(const Tensor& x, DType dtype) {
  return x.dtype() == dtype ? x : apply(ops::cast, {x}, {static_cast<int64_t>(dtype)});
}

Tensor contiguous(const Tensor& x) {
  return x.spec().is_row_major() ? x : apply(ops::copy, {x}, all_axes(x.rank()));
}

Tensor with_memory_order(const Tensor& x, const Dims& order) {
  if (!std::ranges::is_permutation(order, all_axes(x.rank()))) {
    fail("with_memory_order: {} is no order for {}; list each axis once", order, x.spec());
  }
  if (x.spec() == Spec::in_order(x.dtype(), x.shape(), order, x.device())) return x;
  return apply(ops::copy, {x}, order);
}

Tensor stop_gradient(const Tensor& x) { return apply(ops::stop_gradient, {x}); }

void detail::refuse_slice_offset(int64_t begin, int64_t length, int64_t size) {
  fail(
      "slice_offset: {} item(s) from offset {} do not fit in an axis of size {}; use an offset of "
      "0 to {}",
      length, begin, size, size - length);
}

Tensor detail::checked_slice_offset(const Tensor& begin, int64_t length, int64_t size,
                                    int64_t rows) {
  if (!is_integer(begin.dtype()) || (begin.numel() != 1 && begin.shape() != Shape{rows})) {
    fail("slice_offset: the offset is {}; pass one integer{}", begin.spec(),
         rows == 1 ? "" : fmt::format(", or one for each of the {} rows", rows));
  }
  return apply(ops::slice_offset, {contiguous(cast(begin, i64))}, {length, size});
}

}  // namespace tandem
