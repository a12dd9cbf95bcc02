#include "tandem/graph/trace.h"
#include "tandem/models/detection/internal/grid.h"
#include "tandem/models/train/loader.h"
#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/index.h"
#include "tandem/ops/join.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {

using detail::anchors_per_cell;
using detail::fields;

Detector::Detector(zoo::Yolo network, Size2d size, Anchors anchors)
    : network(std::move(network)), size(size), anchors(std::move(anchors)) {
  if (size.height < 32 || size.width < 32 || size.height % 32 != 0 || size.width % 32 != 0)
    fail("Detector: the size is {}x{}; use multiples of 32", size.height, size.width);
  const auto is_sound = [](Anchor anchor) { return anchor.width > 0 && anchor.height > 0; };
  const size_t wanted = anchors_per_cell * this->network.levels.size();
  if (this->anchors.size() != wanted || !std::ranges::all_of(this->anchors, is_sound))
    fail("Detector: got {} anchors; give {}, with sides above 0", this->anchors.size(), wanted);
}

Tensor Detector::forward(const Tensor& images) const {
  if (images.rank() != 4 || images.size(2) != size.height || images.size(3) != size.width)
    fail("Detector: got {}, but takes [N,3,{},{}]", images.spec(), size.height, size.width);
  TensorList levels;
  for (const Tensor& raw : network(images)) {
    const Shape by_box{raw.size(0), raw.size(2) * raw.size(3) * anchors_per_cell,
                       raw.size(1) / anchors_per_cell};
    levels.push_back(reshape(transpose(raw, {0, 2, 3, 1}), by_box));
  }
  return cast(concat(levels, 1), f32);
}

Tensor Detector::detections(const Tensor& predictions, const SuppressionOptions& options) const {
  const DeviceScope beside(predictions.device());
  const Tensor boxes = detail::Grid(*this).decode(predictions);
  const int64_t classes = predictions.size(2) - 5;
  Tensor scores = sigmoid(fields(predictions, 4, 5));
  // The published loss never trains a lone class.
  if (classes > 1) scores *= sigmoid(fields(predictions, 5, 5 + classes));
  const Tensor kept = non_max_suppression(boxes, scores, options);
  const Tensor picks = maximum(kept, 0);
  const Tensor box = cast(cast(picks, f64) / classes, i64);
  const Tensor rows =
      concat({clip(gather(boxes, expand_dims(box, -1), 1), 0, 1),
              stack({cast(picks - box * classes, f32), gather(flatten(scores, 1), picks, 1)}, -1)},
             -1);
  return where(expand_dims(kept >= 0, -1), rows, tensor({0.F, 0.F, 0.F, 0.F, -1.F, 0.F}));
}

void Detector::expect_background() const {
  for (const zoo::Yolo::Level& level : network.levels) {
    const Variable bias = level.output.parameters().back();
    std::vector<float> values(bias.spec().numel());
    for (size_t at = 4; at < values.size(); at += values.size() / anchors_per_cell) values[at] = -4;
    bias.assign(cast(tensor(values), bias.dtype()));
  }
}

std::vector<Boxes> detect_all(const Detector& detector, const Dataset& data,
                              const SuppressionOptions& options, int64_t batch) {
  const nn::ModeScope evaluating = detector.in_mode(false);
  const NoGrad no_grad;
  const Device device = detector.parameters()[0].spec().device();
  const auto detect =
      trace([&](const Tensor& images) { return detector.detections(detector(images), options); });
  std::vector<Boxes> found;
  Loader loader(data, {.batch = batch, .shuffle = false});
  while (const std::optional<Sample> images = loader.next()) {
    const Tensor rows = detect(images->input.to(device));
    for (const Tensor& own : split(rows, rows.size(0))) found.push_back(boxes_in(squeeze(own, 0)));
  }
  return found;
}

}  // namespace tandem
