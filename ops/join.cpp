#include "tandem/ops/join.h"

#include "tandem/ops/internal/batching.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/nests/writer.h"
#include "tandem/ops/view.h"

namespace tandem {
namespace {

// How much a spec says about memory order: axes of stride 0 say nothing.
int64_t placed_axes(const Spec& spec) {
  return spec.rank() - std::ranges::count(spec.strides(), 0);
}

std::vector<Spec> concat_shape(const Signature& call) {
  const int64_t axis = call.attrs[0];
  const Spec& first = call.inputs[0];
  Shape shape = first.shape();
  shape[axis] = 0;
  for (const Spec& input : call.inputs) {
    Shape others = input.shape();
    if (input.rank() == first.rank()) others[axis] = shape[axis];
    if (others != shape) {
      fail("concat: cannot join {} and {} along axis {}; every other size must match", first, input,
           axis);
    }
    shape[axis] += input.shape()[axis];
    (void)Spec(first.dtype(), shape);  // Throws before the sum can wrap.
  }
  return {std::ranges::max_element(call.inputs, {}, placed_axes)->dense(first.dtype(), shape)};
}

void concat_gradient(GradientCall& call) {
  const auto axis = static_cast<int>(call.attrs()[0]);
  int64_t begin = 0;
  for (int i = 0; i < call.input_count(); ++i) {
    const int64_t end = begin + call.input_spec(i).shape()[axis];
    call.give(i, [&] { return slice(call.upstream(), axis, begin, end); });
    begin = end;
  }
}

bool concat_nests(detail::NestWriter& call) {
  const int64_t axis = (*call.attrs)[0];
  for (int64_t begin = 0; const nests::Placed& piece : call.inputs) {
    const int64_t length = piece.spec.shape()[axis];
    call.copy(piece, call.outputs[0].sliced(axis, std::exchange(begin, begin + length), length));
  }
  return true;
}

}  // namespace

constinit const Op ops::concat{.name = "concat",
                               .attribute_names = "axis",
                               .shape = concat_shape,
                               .gradient = concat_gradient,
                               .reads = reads_nothing,
                               .batch = detail::batch_along_axis,
                               .nests = concat_nests,
                               .sample = {"vector vector 0"}};

Tensor concat(TensorSpan tensors, int axis) {
  if (tensors.empty()) fail("concat: got no tensors; pass at least one");
  DType dtype = boolean;
  for (const Tensor& tensor : tensors) dtype = promote_types(dtype, tensor.dtype());
  TensorList promoted;
  for (const Tensor& tensor : tensors) promoted.push_back(cast(tensor, dtype));
  const PoolVector<TensorRef> inputs(promoted.begin(), promoted.end());
  return apply(ops::concat, inputs, {resolve_axis("concat", axis, tensors[0].spec())});
}

Tensor stack(TensorSpan tensors, int axis) {
  if (tensors.empty()) fail("stack: got no tensors; pass at least one");
  axis = resolve_axis("stack", axis, tensors[0].spec(), 1);
  TensorList expanded;
  for (const Tensor& tensor : tensors) {
    if (tensor.shape() != tensors[0].shape()) {
      fail("stack: got {} and {}; every shape must be the same", tensors[0].spec(), tensor.spec());
    }
    expanded.push_back(expand_dims(tensor, axis));
  }
  return concat(expanded, axis);
}

Tensor pad(const Tensor& x, const std::vector<std::pair<int64_t, int64_t>>& widths, Scalar value) {
  if (std::ssize(widths) != x.rank()) {
    fail("pad: got {} pairs of widths for {}; give one per axis", widths.size(), x.spec());
  }
  const Tensor filler = value.to_tensor(x.dtype(), "pad");
  Tensor result = x;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto [before, after] = widths[axis];
    if (before < 0 || after < 0) {
      fail("pad: axis {} has widths {} and {}; use 0 or more, or slice to crop", axis, before,
           after);
    }
    const auto border = [&](int64_t width) {
      Shape shape = result.shape();
      shape[axis] = width;
      return broadcast_to(filler, shape);
    };
    if (before != 0 || after != 0) result = concat({border(before), result, border(after)}, axis);
  }
  return result;
}

OpList families::joins() { return {&ops::concat}; }

}  // namespace tandem
