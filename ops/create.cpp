#include "tandem/ops/create.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/math.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/transfer.h"

namespace tandem {

Tensor full_like(const Spec& like, Scalar value) {
  Tensor element = value.to_tensor(like.dtype(), "full");
  if (!like.device().is_cpu()) element = detail::copy_to(element, like.device());
  if (like.rank() == 0) return element;
  if (like.numel() == 1)  // No tape watches the element, so only a tracer needs to hear of this.
    return is_tracing() ? broadcast_to(element, like.shape()) : detail::make_view(element, like, 0);
  return with_memory_order(broadcast_to(element, like.shape()), like.memory_order());
}

Tensor full(const Shape& shape, Scalar value, DType dtype) {
  return full_like(Spec(dtype, shape, default_device()), value);
}

Tensor zeros(const Shape& shape, DType dtype) { return full(shape, 0, dtype); }
Tensor ones(const Shape& shape, DType dtype) { return full(shape, 1, dtype); }
Tensor arange(int64_t begin, int64_t end, int64_t step) {
  int64_t span = 0;
  if (step == 0 || __builtin_sub_overflow(end, begin, &span) || span == INT64_MIN)
    fail("arange: cannot count from {} to {} by {}; use a step other than 0, and a shorter range",
         begin, end, step);
  const int64_t count =
      span == 0 || (span > 0) != (step > 0) ? 0 : (span / step) + (span % step != 0 ? 1 : 0);
  Tensor numbers = detail::allocate_tensor(Spec(i64, {count}));
  for (int64_t i = 0; i < count; ++i)
    reinterpret_cast<int64_t*>(numbers.impl().data)[i] = begin + (i * step);
  return detail::copy_to(numbers, default_device());
}

Tensor linspace(double first, double last, int64_t count, DType dtype) {
  if (count < 0) fail("linspace: the count is {}; use 0 or more", count);
  if (count < 2)
    return cast(full({count}, is_integer(dtype) ? std::floor(first) : first, f64), dtype);
  const Tensor places = arange(count);
  const double step = (last - first) / static_cast<double>(count - 1);
  const Tensor points = where(places == count - 1, last, cast(places, f64) * step + first);
  return cast(is_integer(dtype) ? floor(points) : points, dtype);
}

Tensor eye(int64_t rows, int64_t columns, int64_t diagonal, DType dtype) {
  if (rows < 0 || columns < 0)
    fail("eye: got {} rows and {} columns; use 0 or more", rows, columns);
  const Tensor places = expand_dims(arange(rows) + std::clamp(diagonal, -rows, columns), 1);
  return contiguous(cast(places == arange(columns), dtype));
}

Tensor zeros_like(const Tensor& like) { return full_like(like.spec(), 0); }
Tensor ones_like(const Tensor& like) { return full_like(like.spec(), 1); }

}  // namespace tandem
