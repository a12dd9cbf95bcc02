#pragma once

#include "tandem/models/train/dataset.h"

namespace tandem {

/// Each amount is the most by which a sample may change, as a fraction.
struct BoxAugmentation {
  bool flips = true;  ///< Left to right.
  bool flips_vertically = false;
  double scale = 0.3;
  double shift = 0.2;
  double color = 0.25;
};

/// For an f32 [3,height,width] input on 0..1, with `box_rows` as its target. The boxes move with
/// the picture, and one that is mostly pushed out of it is dropped.
SampleTransform augment_boxes(const BoxAugmentation& amounts = {});

}  // namespace tandem
