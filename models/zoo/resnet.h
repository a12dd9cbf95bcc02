// ResNets (He et al., 2015) with torchvision's structure and tensor names. They return logits.
#pragma once

#include <array>

#include "tandem/models/nn/layers.h"
#include "tandem/models/nn/sequential.h"

namespace tandem::zoo {

struct ResNet : nn::Module<ResNet> {
  enum class Block : uint8_t { basic, bottleneck };

  ResNet(Block block, const std::array<int, 4>& depths, int64_t classes);
  void members(nn::Members& m);
  Tensor forward(const Tensor& images) const;

  nn::Conv2d conv1;
  nn::BatchNorm2d bn1;
  std::array<nn::Sequential, 4> layers;
  nn::Linear fc;
};

ResNet resnet18(int64_t classes = 1000);
/// Version 1.5 strides in a bottleneck's 3x3 convolution, where the paper does in its first 1x1.
ResNet resnet50_v1_5(int64_t classes = 1000);

}  // namespace tandem::zoo
