// A folder with one folder of pictures for each class. Link tandem::data.
#pragma once

#include <filesystem>

#include "tandem/models/train/dataset.h"
#include "tandem/models/zoo/catalog.h"

namespace tandem {

/// Samples are a picture as `load_image` gives it, and an i64 label. Pictures are JPEG or PNG files
/// at any depth in a class's folder, and are decoded as they are asked for.
class ImageFolder final : public Dataset {
 public:
  /// Classes are numbered in the order of `class_names`, or by default of the folders' names.
  explicit ImageFolder(const std::filesystem::path& folder,
                       std::vector<std::string> class_names = {});

  int64_t size() const override { return std::ssize(files_); }
  Sample sample(int64_t index, const Generator& random) const override;
  std::string origin(int64_t index) const override { return files_.at(index).first; }

  const std::vector<std::string>& class_names() const { return class_names_; }

 private:
  std::vector<std::string> class_names_;
  std::vector<std::pair<std::filesystem::path, int64_t>> files_;
};

struct LabeledSplit {
  DatasetSplit data;
  std::vector<std::string> class_names;
};

/// `folder` has class folders, or has them under `train` or `training`. Then the first there is of
/// `val`, `valid`, `validation`, `test` and `testing` is held out.
LabeledSplit load_image_folders(const std::filesystem::path& folder);

/// Turns a sample's picture into a model's [channels,height,width] input, by `preprocess_image`.
SampleTransform preprocess_samples(int64_t channels, Size2d size,
                                   const zoo::Preprocessing& steps = {});

}  // namespace tandem
