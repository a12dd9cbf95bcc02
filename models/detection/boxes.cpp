#include "tandem/models/detection/boxes.h"

#include <set>

#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

constexpr double matching_overlap = 0.5;

// Whether each detection that counts is right, the most confident first.
std::vector<bool> verdicts(const std::vector<Boxes>& detections, const std::vector<Boxes>& objects,
                           int64_t label) {
  std::vector<std::pair<const Box*, size_t>> ranked;
  for (size_t picture = 0; picture < detections.size(); ++picture) {
    for (const Box& box : detections[picture]) {
      if (box.label == label) ranked.emplace_back(&box, picture);
    }
  }
  std::ranges::stable_sort(ranked, {}, [](const auto& entry) { return -entry.first->score; });
  std::vector<bool> are_right;
  std::set<const Box*> found;
  for (const auto& [box, picture] : ranked) {
    const Box* nearest = nullptr;
    double best = 0;
    for (const Box& object : objects[picture]) {
      const double overlap = object.label == label ? intersection_over_union(*box, object) : 0;
      if (overlap > best) std::tie(nearest, best) = std::pair(&object, overlap);
    }
    if (best < matching_overlap) {
      are_right.push_back(false);
    } else if (!nearest->is_difficult) {
      are_right.push_back(found.insert(nearest).second);
    }
  }
  return are_right;
}

// Each right detection earns the best precision from its rank on.
double area_under(const std::vector<bool>& are_right, int64_t objects) {
  auto right = static_cast<double>(std::count(are_right.begin(), are_right.end(), true));
  double best = 0;
  double area = 0;
  for (size_t rank = are_right.size(); rank > 0; --rank) {
    if (!are_right[rank - 1]) continue;
    best = std::max(best, right-- / static_cast<double>(rank));
    area += best;
  }
  return area / static_cast<double>(objects);
}

}  // namespace

double intersection_over_union(const Box& a, const Box& b) {
  const double shared = double{std::max(std::min(a.x2, b.x2) - std::max(a.x1, b.x1), 0.F)} *
                        std::max(std::min(a.y2, b.y2) - std::max(a.y1, b.y1), 0.F);
  const auto area = [](const Box& box) { return double{box.x2 - box.x1} * (box.y2 - box.y1); };
  return shared > 0 ? shared / (area(a) + area(b) - shared) : 0;
}

Tensor box_rows(const Boxes& boxes, int64_t rows) {
  if (std::ssize(boxes) > rows)
    fail("box_rows: {} boxes do not fit in {} rows", boxes.size(), rows);
  std::vector<float> values;
  for (int64_t row = 0; row < rows; ++row) {
    const Box box = row < std::ssize(boxes) ? boxes[row] : Box{0, 0, 0, 0, -1};
    values.insert(values.end(), {box.x1, box.y1, box.x2, box.y2, static_cast<float>(box.label)});
  }
  return tensor(values, {rows, 5});
}

Boxes boxes_in(const Tensor& rows) {
  if (rows.rank() != 2 || rows.size(1) < 5 || rows.size(1) > 6)
    fail("boxes_in: got {}; pass one picture's rows, of 5 or 6 numbers", rows.spec());
  const std::vector<float> values = rows.to_vector<float>();
  Boxes boxes;
  for (int64_t at = 0; at < rows.numel(); at += rows.size(1)) {
    const float* row = &values[at];
    if (row[4] >= 0)
      boxes.push_back({row[0], row[1], row[2], row[3], static_cast<int64_t>(row[4]),
                       rows.size(1) == 6 ? row[5] : 1});
  }
  return boxes;
}

AveragePrecision mean_average_precision(const std::vector<Boxes>& detections,
                                        const std::vector<Boxes>& objects, int64_t classes) {
  if (detections.size() != objects.size())
    fail("mean_average_precision: got detections for {} pictures, and objects for {}",
         detections.size(), objects.size());
  AveragePrecision result;
  double total = 0;
  double present = 0;
  for (int64_t label = 0; label < classes; ++label) {
    ClassPrecision& own = result.classes.emplace_back();
    for (size_t picture = 0; picture < objects.size(); ++picture) {
      own.detections += std::ranges::count(detections[picture], label, &Box::label);
      own.objects += std::ranges::count_if(objects[picture], [&](const Box& box) {
        return box.label == label && !box.is_difficult;
      });
    }
    if (own.objects == 0) continue;
    total += own.average_precision.emplace(
        area_under(verdicts(detections, objects, label), own.objects));
    result.mean = total / ++present;
  }
  return result;
}

}  // namespace tandem
