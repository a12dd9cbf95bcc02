// DenseNets (Huang et al., 2016), with torchvision's tensor names.
#pragma once

#include <variant>

#include "tandem/models/nn/layers.h"
#include "tandem/models/nn/sequential.h"

namespace tandem::zoo {

enum class DataFormat : uint8_t { channels_first, channels_last };

/// The arguments of TensorFlow's eager example, under its names.
struct DenseNetOptions {
  int64_t depth_of_model = 121;
  int64_t growth_rate = 32;
  int64_t num_of_blocks = 4;
  int64_t output_classes = 1000;
  /// One count for each block, or one for all. -1 takes it from the depth, for three blocks.
  std::variant<std::vector<int64_t>, int64_t> num_layers_in_each_block =
      std::vector<int64_t>{6, 12, 24, 16};
  /// The axis order of the images, and of the features if there is no top.
  DataFormat data_format = DataFormat::channels_first;
  bool bottleneck = true;
  double compression = 0.5;
  double weight_decay = 1e-4;
  double dropout_rate = 0;
  bool pool_initial = false;
  bool include_top = true;

  /// Keras and torchvision pad the stem alike on every side, where that example pads as SAME.
  bool symmetric_stem = false;
  nn::BatchNormOptions norm{.eps = 1e-3, .momentum = 0.01};
};

struct DenseNet : nn::Module<DenseNet> {
  explicit DenseNet(const DenseNetOptions& options);
  void members(nn::Members& m) { m("", layers); }
  /// Logits, or with no top the last block's features.
  Tensor forward(const Tensor& images) const;

  /// `weight_decay` times the sum of the squares of every filter, to add to a loss.
  Tensor regularization_loss() const;

  DenseNetOptions options;
  nn::AnyModule layers;
};

/// Keras's, but for torchvision's 161.
DenseNet densenet121(int64_t classes = 1000);
DenseNet densenet161(int64_t classes = 1000);
DenseNet densenet169(int64_t classes = 1000);
DenseNet densenet201(int64_t classes = 1000);

}  // namespace tandem::zoo
