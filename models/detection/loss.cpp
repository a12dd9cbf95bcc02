// Each object answers to one prediction: that of its centre's cell, with the anchor most like it.
// Every other prediction should say that it has no object, unless it overlaps one by half.
#include "tandem/models/detection/internal/grid.h"
#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/index.h"
#include "tandem/ops/math.h"
#include "tandem/ops/reduce.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

using detail::field;
using detail::fields;
using detail::Grid;

constexpr double excusing_overlap = 0.5;

Tensor area_of(const Tensor& sizes) { return field(sizes, 0) * field(sizes, 1); }

// [N,A,B], for corners [N,A,4] and [N,B,4].
Tensor overlaps(const Tensor& first, const Tensor& second) {
  const Tensor a = expand_dims(first, 2);
  const Tensor b = expand_dims(second, 1);
  const auto side = [&](int axis) {
    return relu(minimum(field(a, axis + 2), field(b, axis + 2)) -
                maximum(field(a, axis), field(b, axis)));
  };
  const auto area = [](const Tensor& box) {
    return area_of(fields(box, 2, 4) - fields(box, 0, 2));
  };
  const Tensor shared = side(0) * side(1);
  return shared / (area(a) + area(b) - shared);
}

// By row of the targets.
struct Assignment {
  Assignment(const Grid& grid, const Tensor& targets)
      : centres((fields(targets, 0, 2) + fields(targets, 2, 4)) * 0.5),
        sizes(fields(targets, 2, 4) - fields(targets, 0, 2)),
        is_object(logical_and(field(targets, 4) >= 0, all(sizes > 0, -1))) {
    sizes = where(expand_dims(is_object, -1), sizes, 1);
    const Tensor anchors = take(grid.anchors, grid.first_boxes);
    const Tensor shared = area_of(minimum(expand_dims(sizes, 2), anchors));
    const Tensor likeness = shared / (expand_dims(area_of(sizes), -1) + area_of(anchors) - shared);
    const Tensor first = take(grid.first_boxes, argmax(likeness, -1));
    const Tensor extents = take(grid.extents, first);
    const Tensor cells = clip(floor(centres * extents), 0, extents - 1);
    boxes = first + cast(multiply_add(field(cells, 1), field(extents, 0), field(cells, 0)), i64) *
                        detail::anchors_per_cell;

    // Of two objects with one prediction, the later has it.
    const Tensor rows = arange(targets.size(1));
    const Tensor rivals =
        logical_and(expand_dims(boxes, 2) == expand_dims(boxes, 1), expand_dims(is_object, 1));
    is_assigned = logical_and(
        is_object, logical_not(any(logical_and(rivals, rows > expand_dims(rows, 1)), -1)));
  }

  Tensor centres, sizes, is_object;
  Tensor boxes, is_assigned;
};

Tensor class_loss(const Tensor& logits, const Tensor& labels, YoloLoss kind) {
  const Tensor wanted = one_hot(cast(maximum(labels, 0), i64), logits.size(-1));
  if (kind == YoloLoss::standard) return sum(softplus(logits) - logits * wanted, -1);
  const Tensor chances = clip(sigmoid(logits), 1e-7, 1 - 1e-7);
  return log(sum(chances, -1)) - sum(log(chances) * wanted, -1);
}

// [N,boxes]
Tensor is_background(const Grid& grid, const Tensor& predictions, const Tensor& targets,
                     const Assignment& objects, YoloLoss kind) {
  const NoGrad no_grad;
  Tensor excuses = overlaps(grid.decode(predictions), fields(targets, 0, 4)) >= excusing_overlap;
  if (kind == YoloLoss::published)
    excuses = logical_and(
        excuses, expand_dims(grid.levels, 1) == expand_dims(take(grid.levels, objects.boxes), 1));
  const Tensor answers =
      expand_dims(arange(grid.levels.numel()), 1) == expand_dims(objects.boxes, 1);
  const Tensor counts = kind == YoloLoss::published ? objects.is_assigned : objects.is_object;
  return logical_not(any(logical_and(logical_or(excuses, answers), expand_dims(counts, 1)), -1));
}

}  // namespace

Tensor Detector::loss(const Tensor& predictions, const Tensor& targets, YoloLoss kind) const {
  if (targets.rank() != 3 || targets.size(0) != predictions.size(0) || targets.size(2) != 5)
    fail("Detector: the targets {} do not suit {}; pass [N,rows,5]", targets.spec(),
         predictions.spec());
  const DeviceScope beside(predictions.device());
  const Grid grid(*this);
  const Assignment objects(grid, targets);
  const Tensor background = where(is_background(grid, predictions, targets, objects, kind),
                                  softplus(field(predictions, 4)), 0);

  const Tensor own = gather(predictions, expand_dims(objects.boxes, -1), 1);
  const auto at_own = [&](const Tensor& table) { return take(table, objects.boxes); };
  const Tensor centre_errors =
      objects.centres * at_own(grid.extents) - at_own(grid.cells) - sigmoid(fields(own, 0, 2));
  const Tensor size_errors = log(objects.sizes / at_own(grid.anchors)) - fields(own, 2, 4);
  const Tensor by_object =
      (2 - area_of(objects.sizes)) * sum(square(centre_errors) + square(size_errors), -1) +
      softplus(-field(own, 4)) + class_loss(fields(own, 5, own.size(2)), field(targets, 4), kind);
  return (sum(background) + sum(where(objects.is_assigned, by_object, 0))) / predictions.size(0);
}

}  // namespace tandem
