#pragma once

#include <cstdint>
#include <type_traits>

#include "tandem/runtime/tensor.h"
#include "tandem/runtime/variable.h"

namespace tandem {

/// A C++ number. Only its kind (bool, integer or float) takes part in promotion.
class Scalar {
 public:
  Scalar() = default;
  template <class T>
    requires std::is_arithmetic_v<T>
  Scalar(T value) : real_(static_cast<double>(value)) {
    if constexpr (std::is_integral_v<T>) {
      integer_ = static_cast<int64_t>(value);
      dtype_ = std::is_same_v<T, bool> ? boolean : i64;
    }
  }

  /// The dtype of a result from this and a tensor: the tensor's, unless this is of a higher kind.
  DType promote_with(DType tensor) const {
    const bool fits_kind = is_float(tensor) || (is_integer(tensor) && !is_float(dtype_));
    return fits_kind ? tensor : dtype_;
  }

  bool is(double value) const { return real_ == value; }

  /// A 0-d tensor on the CPU. Throws, naming `op`, if an integer dtype cannot hold the value.
  Tensor to_tensor(DType dtype, const char* op) const;

 private:
  double real_ = 0;
  int64_t integer_ = 0;
  DType dtype_ = f32;
};

/// An argument that may be a Tensor, a Variable or a number. It borrows a Tensor, so use it only
/// as a parameter.
class Operand : detail::Pinned {
 public:
  Operand(const Tensor& tensor) : tensor_(&tensor) {}
  Operand(const Variable& variable) : snapshot_(variable.value()), tensor_(&snapshot_) {}
  Operand(Scalar scalar) : scalar_(scalar) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Operand(T value) : scalar_(value) {}

  /// Null for a number.
  const Tensor* tensor() const { return tensor_; }
  const Scalar& scalar() const { return scalar_; }

 private:
  Tensor snapshot_;
  const Tensor* tensor_ = nullptr;
  Scalar scalar_;
};

}  // namespace tandem
