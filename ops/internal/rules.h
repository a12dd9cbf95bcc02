// Checks and adapters that several families of ops share.
#pragma once

#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/internal/registry.h"
#include "tandem/runtime/autocast.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {

inline void require_float(const char* op, const Spec& x) {
  if (!is_float(x.dtype())) fail("{}: got {}, but needs floats; cast it to f32", op, x);
}

inline void require_same_dtype(const char* op, const Spec& a, const Spec& b) {
  if (a.dtype() != b.dtype()) {
    fail("{}: dtypes differ: {} and {}; cast one to the other's dtype", op, a, b);
  }
}

inline void require_image(const char* op, const Spec& x) {
  if (x.rank() != 4) {
    fail("{}: got {}, but needs [batch,channels,height,width]; add or merge axes", op, x);
  }
  require_float(op, x);
}

/// `x` in its compute dtype, for work that must round to 16 bits only once.
inline Tensor widened(const Tensor& x) { return cast(x, compute_dtype(x.dtype())); }

/// The memory order that image kernels take `x` in, and give their results in. It has the channels
/// innermost, except that a GPU keeps a row-major input's order.
inline Dims image_order(const Spec& x) {
  Dims order = all_axes(x.rank());
  order.erase(1);
  order.push_back(1);
  const bool keeps_rows = !x.device().is_cpu() && x.is_row_major() &&
                          x != Spec::in_order(x.dtype(), x.shape(), order, x.device());
  return keeps_rows ? all_axes(x.rank()) : order;
}

/// As many images as `like` has.
inline Spec image_spec(const Spec& like, int64_t channels, Size2d size) {
  const Shape shape{like.shape()[0], channels, size.height, size.width};
  return Spec::in_order(like.dtype(), shape, image_order(like), like.device());
}

inline Tensor as_kernel_image(const Tensor& x) {
  return with_memory_order(x, image_order(x.spec()));
}

/// The dtype that a matmul or convolution runs in. Without an Autocast, its operands must share it.
/// The kernel rounds the weight as it packs it, so an unchanged weight is not cast on every call.
inline DType contraction_dtype(const char* op, const Tensor& x, const Tensor& weight,
                               const Tensor& bias) {
  const std::optional<DType> wanted = autocast_dtype();
  const auto follows = [&](const Tensor& operand) {
    return wanted && compute_dtype(operand.dtype()) == f32;
  };
  for (const Tensor* other : {&weight, &bias}) {
    if (other->defined() && (!follows(x) || !follows(*other)))
      require_same_dtype(op, x.spec(), other->spec());
  }
  return follows(x) ? wanted.value_or(f32) : x.dtype();
}

}  // namespace tandem::detail
