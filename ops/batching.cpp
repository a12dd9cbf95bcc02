#include "tandem/ops/internal/batching.h"

#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::detail {

Tensor apply_to(const Op& op, const TensorList& inputs, const Attrs& attrs) {
  return apply(op, PoolVector<TensorRef>(inputs.begin(), inputs.end()), attrs);
}

Shape with_batch(int64_t size, Shape shape) {
  shape.insert(0, size);
  return shape;
}

Tensor stacked(const BatchCall& call, size_t input) {
  const Tensor& x = call.inputs[input];
  return call.varies[input] ? x : broadcast_to(x, with_batch(call.size, x.shape()));
}

Tensor merged(const BatchCall& call, size_t input) {
  const Tensor x = stacked(call, input);
  Shape shape = x.shape();
  shape.erase(0);
  shape[0] *= call.size;
  return reshape(x, shape);
}

Tensor aligned(const BatchCall& call, size_t input, int rank) {
  const Tensor& x = call.inputs[input];
  if (!call.varies[input]) return x;
  Shape shape = x.shape();
  while (shape.size() <= rank) shape.insert(1, 1);
  return reshape(x, shape);
}

Tensor batch_elementwise(const BatchCall& call) {
  TensorList inputs;
  for (size_t i = 0; i < call.inputs.size(); ++i)
    inputs.push_back(aligned(call, i, call.output.rank()));
  return apply_to(call.op, inputs, call.attrs);
}

Tensor batch_rows(const BatchCall& call) {
  TensorList inputs;
  for (size_t i = 0; i < call.inputs.size(); ++i) inputs.push_back(contiguous(stacked(call, i)));
  return apply_to(call.op, inputs, call.attrs);
}

Tensor batch_along_axis(const BatchCall& call) {
  TensorList inputs;
  for (size_t i = 0; i < call.inputs.size(); ++i) inputs.push_back(stacked(call, i));
  Attrs attrs = call.attrs;
  ++attrs[0];
  return apply_to(call.op, inputs, attrs);
}

}  // namespace tandem::detail
