#include "tandem/runtime/scalar.h"

#include <cmath>

#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem {

Tensor Scalar::to_tensor(DType dtype, const char* op) const {
  return visit_dtype(dtype, [&]<class T>() {
    static const Spec spec(dtype_of<T>(), {});
    Tensor result = detail::allocate_tensor(spec);
    T& element = *reinterpret_cast<T*>(result.impl().data);
    if constexpr (std::is_same_v<T, bool>) {
      element = real_ != 0;
    } else if constexpr (std::is_integral_v<T>) {
      // An unsigned number from 2^63 on has wrapped round.
      const bool whole = is_float(dtype_) ? std::trunc(real_) == real_ && std::abs(real_) < 0x1p63
                                          : (integer_ < 0) == (real_ < 0);
      const int64_t value = whole && is_float(dtype_) ? static_cast<int64_t>(real_) : integer_;
      if (!whole || !std::in_range<T>(value)) {
        fail("{}: the number {} does not fit in {}; cast the tensor to a wider dtype", op, real_,
             dtype);
      }
      element = static_cast<T>(value);
    } else if constexpr (std::is_same_v<T, double>) {
      element = real_;
    } else {
      element = T(static_cast<float>(real_));
    }
    return result;
  });
}

}  // namespace tandem
