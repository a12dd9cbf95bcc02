// Where each prediction of a detector sits.
#pragma once

#include "tandem/models/detection/detector.h"
#include "tandem/ops/view.h"

namespace tandem::detail {

inline constexpr int64_t anchors_per_cell = 3;

/// Items `begin` to `end` of the last axis.
inline Tensor fields(const Tensor& x, int64_t begin, int64_t end) {
  return slice(x, -1, begin, end);
}
inline Tensor field(const Tensor& x, int64_t index) {
  return squeeze(fields(x, index, index + 1), -1);
}

/// Constants, on the default device. Pairs are (x, y), and sizes fractions of the picture.
struct Grid {
  explicit Grid(const Detector& detector);

  /// The corners [N,boxes,4] of raw predictions, not clipped.
  Tensor decode(const Tensor& predictions) const;

  Tensor cells, extents, anchors;  ///< [boxes,2]: its cell, its level's cells, and its anchor.
  Tensor levels;                   ///< [boxes]
  Tensor first_boxes;  ///< i64 [anchors]: the prediction that has each in the first cell.
};

}  // namespace tandem::detail
