#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tandem/runtime/device.h"
#include "tandem/runtime/dims.h"
#include "tandem/runtime/dtype.h"

namespace tandem {

/// Everything about a tensor but its values. Shape rules, kernel preparation and trace keys see
/// only this. Strides that cannot matter (an axis of size 1, an empty tensor) are stored as 0, so
/// equal layouts compare equal. A negative size, or more than 2^48 elements, throws.
class Spec {
 public:
  Spec() : Spec(f32, {}) {}
  /// Row-major.
  Spec(DType dtype, const Shape& shape, Device device = cpu());
  Spec(DType dtype, const Shape& shape, const Strides& strides, Device device = cpu());

  /// Dense, with axes laid out as `order` lists them, outermost first.
  static Spec in_order(DType dtype, const Shape& shape, const Dims& order, Device device = cpu());

  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const Shape& shape() const { return shape_; }
  const Strides& strides() const { return strides_; }
  int rank() const { return shape_.size(); }
  int64_t numel() const { return numel_; }
  int64_t bytes() const { return numel_ * size_of(dtype_); }
  uint64_t hash() const { return hash_; }

  /// The axes from outermost to innermost in memory. Axes of stride 0 keep their place.
  Dims memory_order() const;
  /// Whether the elements fill a block of memory exactly once, in some order of axes.
  bool is_dense() const;
  bool is_row_major() const;
  /// Whether some element is seen more than once.
  bool is_broadcast() const;

  /// A dense spec on this device, in this memory order. `shape` has this rank.
  Spec dense(DType dtype, const Shape& shape) const;
  Spec dense() const { return dense(dtype_, shape_); }
  Spec on(Device device) const { return {dtype_, shape_, strides_, device}; }

  friend bool operator==(const Spec& a, const Spec& b) {
    if (a.dtype_ != b.dtype_ || a.device_ != b.device_ || a.rank() != b.rank()) return false;
    for (int axis = 0; axis < a.rank(); ++axis) {
      if (a.shape_[axis] != b.shape_[axis] || a.strides_[axis] != b.strides_[axis]) return false;
    }
    return true;
  }

 private:
  uint64_t hash_ = 0;
  int64_t numel_ = 1;
  DType dtype_;
  Device device_;
  Shape shape_;
  Strides strides_;
};

/// 0, 1, ..., rank - 1: the row-major order.
Dims all_axes(int rank);

/// Counts a negative axis from the end. Throws, naming `op`, if `spec` has no such axis.
int resolve_axis(const char* op, int64_t axis, const Spec& spec, int extra_axes = 0);

/// NumPy's broadcasting of two shapes, or nothing if they do not fit.
std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b);

/// The strides under which `spec` reads as if broadcast to `rank` axes.
Strides broadcast_strides(const Spec& spec, int rank);

/// The elements of memory from the first that `spec` sees to the last.
int64_t memory_extent(const Spec& spec);

/// Formats as `f32[2,3]`.
std::string to_string(const Spec& spec);
std::ostream& operator<<(std::ostream& stream, const Spec& spec);

}  // namespace tandem
