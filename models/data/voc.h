// Pictures with Pascal VOC annotations. Link tandem::data.
#pragma once

#include <filesystem>

#include "tandem/models/detection/boxes.h"
#include "tandem/models/train/dataset.h"
#include "tandem/ops/window.h"

namespace tandem {

struct AnnotatedImage {
  std::filesystem::path path;
  Size2d size;
  Boxes objects;
};
using AnnotatedImages = std::vector<AnnotatedImage>;

struct VocFolder {
  AnnotatedImages training, validation, test;
  std::vector<std::string> class_names;
};

/// docs/detection.md lists the layouts. Without `class_names`, they are those of the training
/// pictures, in order. Every picture is decoded once, so a bad one is found at the start.
VocFolder load_voc_folder(const std::filesystem::path& folder,
                          std::vector<std::string> class_names = {});

/// Inputs are `detector_input`s with no batch axis, and targets `box_rows`. Up to 1 GiB of
/// resized pictures is kept in memory.
DatasetPtr box_dataset(AnnotatedImages pictures, Size2d size);

/// From a loaded picture of any shape to f32 [1,3,height,width] on 0..1, stretched.
Tensor detector_input(const Tensor& image, Size2d size);

}  // namespace tandem
