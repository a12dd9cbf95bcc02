// Random changes to a sample's [channels,height,width] input, for `transformed`.
#pragma once

#include "tandem/models/train/dataset.h"

namespace tandem {

/// Mirrors left and right, half of the time.
SampleTransform random_flip();

/// Moves the picture along each axis by up to `fraction` of its size, and fills with zeros.
SampleTransform random_shift(double fraction = 0.1);

}  // namespace tandem
