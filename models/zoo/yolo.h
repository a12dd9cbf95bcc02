// The networks of YOLOv3 (Redmon and Farhadi, 2018).
#pragma once

#include "tandem/models/nn/sequential.h"

namespace tandem::zoo {

/// Its state is in the order of Darknet's weight files.
struct Yolo : nn::Module<Yolo> {
  /// One level of the pyramid, from the coarsest on.
  struct Level {
    std::optional<nn::AnyModule> upsample;  ///< From the level before.
    nn::AnyModule neck, output;
  };

  void members(nn::Members& m);
  /// For sides that are multiples of 32. Gives each level's raw [N, 3 * (5 + classes), rows,
  /// columns]: for each anchor, the box's four numbers, its objectness and the classes' logits.
  std::vector<Tensor> forward(const Tensor& images) const;

  std::vector<nn::AnyModule> darknet;  ///< The last stage feeds the first level, and so on.
  std::vector<Level> levels;
};

Yolo yolov3(int64_t classes = 80);
Yolo yolov3_tiny(int64_t classes = 80);

}  // namespace tandem::zoo
