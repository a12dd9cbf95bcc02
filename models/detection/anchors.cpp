#include "tandem/models/detection/internal/grid.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

constexpr int rounds = 100;

float area_of(Anchor shape) { return shape.width * shape.height; }

double likeness(Anchor a, Anchor b) {
  return intersection_over_union({0, 0, a.width, a.height}, {0, 0, b.width, b.height});
}

}  // namespace

Anchors published_anchors(size_t levels) {
  if (levels == 2) return {{10, 14}, {23, 27}, {37, 58}, {81, 82}, {135, 169}, {344, 319}};
  if (levels != 3) fail("published_anchors: there are none for {} levels; use 2 or 3", levels);
  return {{10, 13},  {16, 30},  {33, 23},   {30, 61},  {62, 45},
          {59, 119}, {116, 90}, {156, 198}, {373, 326}};
}

Anchors fit_anchors(const std::vector<Boxes>& objects, Size2d size, size_t levels) {
  std::vector<Anchor> shapes;
  for (const Boxes& boxes : objects) {
    for (const Box& box : boxes) {
      shapes.push_back({(box.x2 - box.x1) * static_cast<float>(size.width),
                        (box.y2 - box.y1) * static_cast<float>(size.height)});
    }
  }
  if (shapes.empty()) return published_anchors(levels);
  std::ranges::stable_sort(shapes, {}, area_of);
  const size_t count = levels * detail::anchors_per_cell;
  Anchors anchors;
  for (size_t i = 0; i < count; ++i)
    anchors.push_back(shapes[((2 * i) + 1) * shapes.size() / (2 * count)]);
  for (int round = 0; round < rounds; ++round) {
    std::vector<std::array<double, 3>> sums(count);
    for (const Anchor shape : shapes) {
      const auto nearest = std::ranges::max_element(
          anchors, {}, [&](Anchor anchor) { return likeness(anchor, shape); });
      auto& [width, height, members] = sums[nearest - anchors.begin()];
      width += shape.width;
      height += shape.height;
      ++members;
    }
    for (size_t i = 0; i < count; ++i) {
      const auto [width, height, members] = sums[i];
      if (members > 0)
        anchors[i] = {static_cast<float>(width / members), static_cast<float>(height / members)};
    }
  }
  std::ranges::stable_sort(anchors, {}, area_of);
  return anchors;
}

}  // namespace tandem
