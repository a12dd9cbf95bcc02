#include "tandem/runtime/spec.h"

#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/hash.h"

namespace tandem {
namespace {

constexpr int64_t max_elements = int64_t{1} << 48;

// The limit leaves room for padded and packed sizes in bytes. Empty axes count as 1 for it,
// so no stride of any accepted shape overflows.
int64_t checked_numel(const Shape& shape) {
  int64_t extent = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0) fail("shape {} has a negative size; sizes must be 0 or more", shape);
    empty = empty || size == 0;
    if (__builtin_mul_overflow(extent, std::max<int64_t>(size, 1), &extent) ||
        extent > max_elements) {
      fail("shape {} is too large: a tensor holds at most 2^48 elements", shape);
    }
  }
  return empty ? 0 : extent;
}

Strides dense_strides(const Shape& shape, const Dims& order) {
  Strides strides = Strides::filled(shape.size(), 0);
  if (checked_numel(shape) == 0) return strides;
  int64_t stride = 1;
  for (int i = order.size() - 1; i >= 0; --i) {
    if (shape[order[i]] != 1) strides[order[i]] = stride;
    stride *= shape[order[i]];
  }
  return strides;
}

// A small spec on the CPU fits in a word, and then no other spec has its hash.
uint64_t hash_of(const Spec& spec) {
  static constexpr std::array<uint8_t, max_rank + 1> bits_by_rank{0, 27, 13, 9, 6, 5, 4, 3, 3};
  const unsigned bits = bits_by_rank[spec.rank()];
  uint64_t word = 0;
  uint64_t all = 0;
  for (int axis = 0; axis < spec.rank(); ++axis) {
    const auto size = static_cast<uint64_t>(spec.shape()[axis]);
    const auto stride = static_cast<uint64_t>(spec.strides()[axis]);
    word = (((word << bits) | size) << bits) | stride;
    all |= size | stride;
  }
  word = (word << 8U) | (static_cast<uint64_t>(spec.rank()) << 4U) |
         static_cast<uint64_t>(spec.dtype());
  if (all >> bits == 0 && spec.device() == cpu()) return detail::unique_hash(word);
  uint64_t hash =
      detail::quick_mix(static_cast<uint64_t>(spec.dtype()) + 1, 256 * spec.device().word());
  for (int axis = 0; axis < spec.rank(); ++axis)
    hash = detail::quick_mix(detail::quick_mix(hash, spec.shape()[axis]), spec.strides()[axis]);
  return (hash & ~detail::unique_hash_bit) | (detail::unique_hash_bit >> 1U);  // Never 0.
}

}  // namespace

void Dims::throw_too_many_axes() {
  fail("a tensor has at most {} axes; merge some with reshape", max_rank);
}

Spec::Spec(DType dtype, const Shape& shape, Device device)
    : Spec(dtype, shape, dense_strides(shape, all_axes(shape.size())), device) {}

Spec::Spec(DType dtype, const Shape& shape, const Strides& strides, Device device)
    : numel_(checked_numel(shape)),
      dtype_(dtype),
      device_(device),
      shape_(shape),
      strides_(strides) {
  if (strides.size() != shape.size() ||
      std::ranges::any_of(strides, [](auto s) { return s < 0; })) {
    fail("strides {} do not suit shape {}: give one stride of 0 or more per axis", strides, shape);
  }
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape_[axis] == 1 || numel_ == 0) strides_[axis] = 0;
  }
  hash_ = hash_of(*this);
}

Spec Spec::in_order(DType dtype, const Shape& shape, const Dims& order, Device device) {
  if (!std::ranges::is_permutation(order, all_axes(shape.size())))
    fail("{} is no memory order for shape {}; list each axis once", order, shape);
  return {dtype, shape, dense_strides(shape, order), device};
}

Dims Spec::memory_order() const {
  Dims order = all_axes(rank());
  for (int i = 0; i < rank(); ++i) {
    for (int j = i + 1; j < rank() && strides_[order[i]] != 0; ++j) {
      if (strides_[order[j]] > strides_[order[i]]) std::swap(order[i], order[j]);
    }
  }
  return order;
}

bool Spec::is_dense() const { return strides_ == dense_strides(shape_, memory_order()); }

bool Spec::is_row_major() const {
  int64_t stride = 1;
  for (int axis = rank() - 1; axis >= 0 && numel_ != 0; stride *= shape_[axis--]) {
    if (shape_[axis] != 1 && strides_[axis] != stride) return false;
  }
  return true;
}

bool Spec::is_broadcast() const {
  for (int axis = 0; axis < rank() && numel_ != 0; ++axis) {
    if (shape_[axis] > 1 && strides_[axis] == 0) return true;
  }
  return false;
}

Spec Spec::dense(DType dtype, const Shape& shape) const {
  return in_order(dtype, shape, memory_order(), device_);
}

Dims all_axes(int rank) {
  Dims axes;
  for (int axis = 0; axis < rank; ++axis) axes.push_back(axis);
  return axes;
}

int resolve_axis(const char* op, int64_t axis, const Spec& spec, int extra_axes) {
  const int rank = spec.rank() + extra_axes;
  if (rank == 0) fail("{}: {} has no axis {}; reshape it to one axis or more", op, spec, axis);
  if (axis < -rank || axis >= rank) {
    fail("{}: axis {} is out of range for {}; use {} to {}", op, axis, spec, -rank, rank - 1);
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (int axis = 0; axis < shorter.size(); ++axis) {
    int64_t& size = result[axis + result.size() - shorter.size()];
    if (size == 1) size = shorter[axis];
    if (shorter[axis] != 1 && shorter[axis] != size) return std::nullopt;
  }
  return result;
}

Strides broadcast_strides(const Spec& spec, int rank) {
  Strides strides = Strides::filled(rank - spec.rank(), 0);
  for (const int64_t stride : spec.strides()) strides.push_back(stride);
  return strides;
}

int64_t memory_extent(const Spec& spec) {
  int64_t extent = spec.numel() == 0 ? 0 : 1;
  for (int axis = 0; axis < spec.rank(); ++axis)
    extent += (spec.shape()[axis] - 1) * spec.strides()[axis];
  return extent;
}

std::string to_string(DType dtype) {
  constexpr std::array names{"bool", "u8", "i8", "i32", "i64", "f16", "bf16", "f32", "f64"};
  return names[static_cast<size_t>(dtype)];
}

std::string to_string(const Dims& dims) {
  std::string text = "[";
  for (int axis = 0; axis < dims.size(); ++axis) {
    text += (axis == 0 ? "" : ",") + std::to_string(dims[axis]);
  }
  return text + "]";
}

std::string to_string(const Spec& spec) {
  return to_string(spec.dtype()) + to_string(spec.shape());
}

}  // namespace tandem
