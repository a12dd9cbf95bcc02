#pragma once

#include "tandem/runtime/spec.h"

namespace tandem::detail {

struct SliceAttrs {
  int64_t axis, begin, length, step;
};

/// `shape` with a size for any -1. Throws unless it holds the elements of `x`.
Shape resolved_shape(const Spec& x, const Shape& shape);

/// The strides that show `x`'s elements, in row-major order, as `shape`; or nothing.
std::optional<Strides> reshaped_strides(const Spec& x, const Shape& shape);

/// All but the last two.
inline Shape leading_axes(const Shape& shape) {
  return Shape(std::span(shape.begin(), std::max(shape.size() - 2, 0)));
}

inline Shape matrices(Shape leading, int64_t rows, int64_t columns) {
  leading.push_back(rows);
  leading.push_back(columns);
  return leading;
}

/// The order of axes that undoes a transpose by this one.
inline Dims inverse_of(const Dims& order) {
  Dims inverse = order;
  for (int i = 0; i < order.size(); ++i) inverse[order[i]] = i;
  return inverse;
}

}  // namespace tandem::detail
