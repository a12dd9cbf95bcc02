// Link tandem::data.
#pragma once

#include <string>

#include "tandem/models/detection/boxes.h"

namespace tandem {

/// A copy of a loaded picture, with each box's outline, name and score in its class's colour. The
/// lettering has only capitals, digits and a few marks.
Tensor draw_boxes(const Tensor& image, const Boxes& boxes, const std::vector<std::string>& names);

}  // namespace tandem
