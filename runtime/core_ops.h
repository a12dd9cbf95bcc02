// The few ops that tensors and Variables themselves rely on. The rest are in ops/.
#pragma once

#include "tandem/runtime/dispatch.h"

namespace tandem {

/// Floats round to nearest. A float becomes an integer by truncation, saturating, with NaN as 0.
/// Narrowing an integer wraps. Anything but zero is true.
Tensor cast(const Tensor& x, DType dtype);

/// `x` in row-major memory. Copies only if it is not.
Tensor contiguous(const Tensor& x);

/// `x` in dense memory with its axes in `order`, outermost first. Copies only if it is not.
Tensor with_memory_order(const Tensor& x, const Dims& order);

/// The same values, as a constant to every tape.
Tensor stop_gradient(const Tensor& x);

namespace detail {
/// `begin` as a 0-d i64, once it is checked that `length` items from there fit in `size`. The check
/// is an op of its own so that a graph can run it before it overwrites any Variable. It may also be
/// an offset for each of `rows`, and then stays a vector.
Tensor checked_slice_offset(const Tensor& begin, int64_t length, int64_t size, int64_t rows = 1);

[[noreturn]] void refuse_slice_offset(int64_t begin, int64_t length, int64_t size);
}  // namespace detail

namespace ops {
extern const Op cast, copy, transfer, stop_gradient, slice_offset, assign_slice;
}  // namespace ops

}  // namespace tandem
