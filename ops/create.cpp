#include "tandem/ops/create.h"

#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem {

Tensor full_like(const Spec& like, Scalar value) {
  Tensor element = value.to_tensor(like.dtype(), "full");
  if (like.numel() == 1) return broadcast_to(element, like.shape());
  return with_memory_order(broadcast_to(element, like.shape()), like.memory_order());
}

Tensor full(const Shape& shape, Scalar value, DType dtype) {
  return full_like(Spec(dtype, shape), value);
}

Tensor zeros(const Shape& shape, DType dtype) { return full(shape, 0, dtype); }
Tensor ones(const Shape& shape, DType dtype) { return full(shape, 1, dtype); }
Tensor zeros_like(const Tensor& like) { return full_like(like.spec(), 0); }
Tensor ones_like(const Tensor& like) { return full_like(like.spec(), 1); }

}  // namespace tandem
