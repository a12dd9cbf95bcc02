#include "tandem/ops/sequence.h"

#include "tandem/ops/index.h"
#include "tandem/ops/internal/batching.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/view.h"

namespace tandem {
namespace {

Tensor as_rows(const char* op, const Tensor& x, int axis) {
  return contiguous(detail::widened(swapaxes(x, resolve_axis(op, axis, x.spec()), -1)));
}

std::vector<Spec> top_indices_shape(const Signature& call) {
  Shape shape = call.inputs[0].shape();
  shape[shape.size() - 1] = call.attrs[0];
  return {Spec(i64, shape, call.inputs[0].device())};
}

}  // namespace

constinit const Op ops::cumsum{
    .name = "cumsum",
    .attribute_names = "reverse",
    .shape = [](const Signature& call) { return std::vector{call.inputs[0]}; },
    .gradient =
        [](GradientCall& call) {
          call.set(0, tandem::cumsum(call.upstream(), -1, call.attrs()[0] == 0));
        },
    .reads = reads_nothing,
    .batch = detail::batch_rows,
    .sample = {"vector 0"}};

constinit const Op ops::top_indices{.name = "top_indices",
                                    .attribute_names = "k largest",
                                    .shape = top_indices_shape,
                                    .batch = detail::batch_rows,
                                    .sample = {"vector 1 1"}};

Tensor cumsum(const Tensor& x, int axis, bool reverse) {
  const DType dtype = is_float(x.dtype()) ? x.dtype() : i64;
  const Tensor sums =
      apply(ops::cumsum, {as_rows("cumsum", cast(x, dtype), axis)}, {reverse ? 1 : 0});
  return swapaxes(cast(sums, dtype), axis, -1);
}

TopK topk(const Tensor& x, int64_t k, int axis, bool largest) {
  axis = resolve_axis("topk", axis, x.spec());
  if (k < 0 || k > x.size(axis))
    fail("topk: k is {} along axis {} of {}; use 0 to {}", k, axis, x.spec(), x.size(axis));
  Tensor indices =
      swapaxes(apply(ops::top_indices, {as_rows("topk", x, axis)}, {k, largest ? 1 : 0}), axis, -1);
  return {apply(ops::gather, {x, indices}, {axis}), std::move(indices)};
}

OpList families::sequences() { return {&ops::cumsum, &ops::top_indices}; }

}  // namespace tandem
