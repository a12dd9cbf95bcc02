// ResNets (He et al., 2015), with torchvision's tensor names.
#pragma once

#include <array>

#include "tandem/models/nn/layers.h"
#include "tandem/models/nn/sequential.h"

namespace tandem::zoo {

struct ResNetOptions {
  enum class Block : uint8_t { basic, bottleneck };
  enum class Origin : uint8_t {
    torchvision,  ///< Version 1.5: a bottleneck strides in its 3x3 convolution. No biases.
    keras,        ///< It strides in its first 1x1, as in the paper. Convolutions have biases.
    tensorflow,   ///< The eager example: Keras's, but its stem pads as SAME, and its pool not at
                  ///< all.
  };
  /// What follows the last block.
  enum class Top : uint8_t { logits, feature_map, average, maximum };

  Origin origin = Origin::torchvision;
  Block block = Block::bottleneck;
  std::array<int, 4> depths{3, 4, 6, 3};
  int64_t classes = 1000;
  /// `feature_map` is the average as [N,C,1,1]; the two pools give [N,C].
  Top top = Top::logits;
};

struct ResNet : nn::Module<ResNet> {
  explicit ResNet(const ResNetOptions& options);
  void members(nn::Members& m);
  Tensor forward(const Tensor& images) const;

  ResNetOptions options;
  nn::Conv2d conv1;
  nn::BatchNorm2d bn1;
  std::array<nn::Sequential, 4> layers;
  std::optional<nn::Linear> fc;
};

/// torchvision's.
ResNet resnet18(int64_t classes = 1000);
ResNet resnet50_v1_5(int64_t classes = 1000);

/// Keras's.
ResNet resnet50(int64_t classes = 1000);
ResNet resnet152(int64_t classes = 1000);

}  // namespace tandem::zoo
