#pragma once

#include "tandem/runtime/op.h"

namespace tandem {

struct SuppressionOptions {
  double score_threshold = 0.5;  ///< A score must be above it.
  double iou_threshold = 0.5;    ///< An overlap above it suppresses.
  int64_t max_detections = 100;
};

/// Greedy non-maximum suppression within each class, for `boxes` [N,B,4] as (x1, y1, x2, y2) and
/// `scores` [N,B,C]. Gives i64 [N,max_detections]: `box * C + class` for each survivor, the best
/// first, and then -1. A tie goes to the lower number. A box whose corners are the wrong way round
/// is empty. It computes in f32.
Tensor non_max_suppression(const Tensor& boxes, const Tensor& scores,
                           const SuppressionOptions& options = {});

namespace ops {

/// Its inputs are row-major f32, and its attributes SuppressionOptions.
extern const Op non_max_suppression;

}  // namespace ops
}  // namespace tandem
