// Labelled boxes on the host, and how well some match others.
#pragma once

#include <optional>

#include "tandem/runtime/tensor.h"

namespace tandem {

/// Its corners are fractions of the picture's width and height.
struct Box {
  float x1, y1, x2, y2;
  int64_t label = 0;
  float score = 1;
  bool is_difficult = false;  ///< Finding or missing it counts for nothing.
};
using Boxes = std::vector<Box>;

double intersection_over_union(const Box& a, const Box& b);

/// f32 [rows,5]: the corners and the label of each box, and then rows with the label -1.
Tensor box_rows(const Boxes& boxes, int64_t rows);

/// From such rows, which may have a score in a sixth column.
Boxes boxes_in(const Tensor& rows);

struct ClassPrecision {
  int64_t objects = 0, detections = 0;
  std::optional<double> average_precision;  ///< Nothing for a class with no objects.
};

struct AveragePrecision {
  std::vector<ClassPrecision> classes;
  std::optional<double> mean;
};

/// Pascal VOC's all-point average precision at an overlap of 0.5. Both lists are by picture.
AveragePrecision mean_average_precision(const std::vector<Boxes>& detections,
                                        const std::vector<Boxes>& objects, int64_t classes);

}  // namespace tandem
