#include "tandem/models/detection/internal/grid.h"

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/join.h"
#include "tandem/ops/math.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {

Grid::Grid(const Detector& detector) {
  const auto [height, width] = detector.size;
  const int64_t level_count = std::ssize(detector.network.levels);
  std::vector<float> all_cells, all_extents, all_anchors, all_levels;
  std::vector<int64_t> firsts(detector.anchors.size());
  const auto add = [](std::vector<float>& pairs, auto x, auto y) {
    pairs.push_back(static_cast<float>(x));
    pairs.push_back(static_cast<float>(y));
  };
  for (int64_t level = 0; level < level_count; ++level) {
    const int64_t rows = height / (32 >> level);
    const int64_t columns = width / (32 >> level);
    for (int64_t box = 0; box < rows * columns * anchors_per_cell; ++box) {
      const int64_t cell = box / anchors_per_cell;
      const int64_t anchor =
          ((level_count - 1 - level) * anchors_per_cell) + (box % anchors_per_cell);
      if (cell == 0) firsts.at(anchor) = std::ssize(all_levels);
      add(all_cells, cell % columns, cell / columns);
      add(all_extents, columns, rows);
      add(all_anchors, detector.anchors[anchor].width / static_cast<float>(width),
          detector.anchors[anchor].height / static_cast<float>(height));
      all_levels.push_back(static_cast<float>(level));
    }
  }
  const Shape pairs{std::ssize(all_levels), 2};
  cells = tensor(all_cells, pairs);
  extents = tensor(all_extents, pairs);
  anchors = tensor(all_anchors, pairs);
  levels = tensor(all_levels);
  first_boxes = tensor(firsts);
}

Tensor Grid::decode(const Tensor& predictions) const {
  if (predictions.rank() != 3 || predictions.size(1) != levels.numel() || predictions.size(2) < 6)
    fail("Detector: got the predictions {}, but gives [N,{},5 + classes]", predictions.spec(),
         levels.numel());
  const Tensor centres = (sigmoid(fields(predictions, 0, 2)) + cells) / extents;
  const Tensor halves = exp(fields(predictions, 2, 4)) * anchors * 0.5;
  return concat({centres - halves, centres + halves}, -1);
}

}  // namespace tandem::detail
