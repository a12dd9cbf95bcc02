// The IDX files that MNIST and Fashion-MNIST come in. Link tandem::data.
#pragma once

#include <filesystem>

#include "tandem/models/train/dataset.h"

namespace tandem {

/// An array of up to 2^30 unsigned bytes, gzipped or not.
/// That is told from the contents, not the name.
Tensor load_idx(const std::filesystem::path& path);

/// Grey pictures as f32 [1,height,width] from 0 to 1, with i64 labels.
class IdxDataset final : public Dataset {
 public:
  /// Throws, naming the file, unless there is one label below `classes` for each picture.
  IdxDataset(const std::filesystem::path& images, const std::filesystem::path& labels,
             int64_t classes = 10);

  int64_t size() const override { return rows_.size(); }
  Sample sample(int64_t index, const Generator& random) const override;
  Sample batch(std::span<const int64_t> indices, uint64_t seed) const override;
  std::string origin(int64_t index) const override;

 private:
  std::string name_;
  TensorDataset rows_;
};

/// Whether `folder` has a file named like `train-images-idx3-ubyte`, or like its labels.
bool is_idx_folder(const std::filesystem::path& folder);

/// Finds the files by the words in their names: `images` or `labels`, and `train` or, for the
/// held-out ones, `t10k` or `test`.
DatasetSplit load_idx_folder(const std::filesystem::path& folder, int64_t classes = 10);

}  // namespace tandem
