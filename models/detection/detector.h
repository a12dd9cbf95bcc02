// A YOLOv3 network with what gives its outputs a meaning. docs/detection.md is the manual.
#pragma once

#include "tandem/models/detection/boxes.h"
#include "tandem/models/train/dataset.h"
#include "tandem/models/zoo/yolo.h"
#include "tandem/ops/suppression.h"
#include "tandem/ops/window.h"

namespace tandem {

/// In pixels of the network's input.
struct Anchor {
  float width, height;
};

/// Three for each level, from the smallest up.
using Anchors = std::vector<Anchor>;

/// Those of YOLOv3 for three levels, and of its tiny form for two.
Anchors published_anchors(size_t levels);

/// By k-means on the overlap of the boxes' shapes, with nothing random in it.
Anchors fit_anchors(const std::vector<Boxes>& objects, Size2d size, size_t levels);

enum class YoloLoss : uint8_t {
  standard,   ///< Each class has a cross-entropy of its own, and any object excuses a prediction.
  published,  ///< yolov3-tf2's, without its L2 term.
};

struct Detector : nn::Module<Detector> {
  Detector(zoo::Yolo network, Size2d size, Anchors anchors);
  void members(nn::Members& m) { m("", network); }

  /// From images of `size`, scaled to 0..1, to raw f32 predictions [N,boxes,5 + classes]. They are
  /// ordered by level, row, column and anchor.
  Tensor forward(const Tensor& images) const;

  /// [N,max_detections,6]: each survivor's corners, label and score, the best first, and then rows
  /// with the label -1. All of it can be traced.
  Tensor detections(const Tensor& predictions, const SuppressionOptions& options = {}) const;

  /// The mean over the batch, for `targets` [N,rows,5] as `box_rows` gives them.
  Tensor loss(const Tensor& predictions, const Tensor& targets,
              YoloLoss kind = YoloLoss::standard) const;

  /// Makes objects unlikely at first, as they are. For an untrained network.
  void expect_background() const;

  zoo::Yolo network;
  Size2d size;
  Anchors anchors;
};

/// What the detector, in evaluation mode, finds in each of the data's inputs.
std::vector<Boxes> detect_all(const Detector& detector, const Dataset& data,
                              const SuppressionOptions& options, int64_t batch = 8);

}  // namespace tandem
