#include "tandem/models/zoo/resnet.h"

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"

namespace tandem::zoo {
namespace {

using namespace nn;

Conv2d conv(int64_t in, int64_t out, int64_t size, int64_t stride = 1) {
  return {in,
          out,
          size,
          {.stride = stride, .padding = size / 2, .bias = false, .init = init::kaiming_normal}};
}

int64_t expansion(ResNet::Block block) { return block == ResNet::Block::basic ? 1 : 4; }

struct ResidualBlock : Module<ResidualBlock> {
  ResidualBlock(ResNet::Block kind, int64_t in, int64_t width, int64_t stride) {
    const int64_t out = width * expansion(kind);
    if (kind == ResNet::Block::basic) {
      convs = {conv(in, width, 3, stride), conv(width, out, 3)};
    } else {
      convs = {conv(in, width, 1), conv(width, width, 3, stride), conv(width, out, 1)};
    }
    for (const Conv2d& layer : convs) norms.emplace_back(layer.weight.shape()[0]);
    if (stride != 1 || in != out)
      downsample = Sequential{conv(in, out, 1, stride), BatchNorm2d(out)};
  }

  void members(Members& m) {
    for (size_t i = 0; i < convs.size(); ++i) {
      m("conv" + std::to_string(i + 1), convs[i]);
      m("bn" + std::to_string(i + 1), norms[i]);
    }
    m("downsample", downsample);
  }

  Tensor forward(const Tensor& x) const {
    Tensor y = norms[0](convs[0](x));
    for (size_t i = 1; i < convs.size(); ++i) y = norms[i](convs[i](relu(y)));
    return relu(y + (downsample ? (*downsample)(x) : x));
  }

  std::vector<Conv2d> convs;
  std::vector<BatchNorm2d> norms;
  std::optional<Sequential> downsample;
};

}  // namespace

ResNet::ResNet(Block block, const std::array<int, 4>& depths, int64_t classes)
    : conv1(conv(3, 64, 7, 2)), bn1(64), fc(512 * expansion(block), classes) {
  int64_t channels = 64;
  for (size_t stage = 0; stage < layers.size(); ++stage) {
    const int64_t width = int64_t{64} << stage;
    for (int i = 0; i < depths[stage]; ++i) {
      layers[stage].layers.emplace_back(
          ResidualBlock(block, channels, width, stage > 0 && i == 0 ? 2 : 1));
      channels = width * expansion(block);
    }
  }
}

void ResNet::members(Members& m) {
  m("conv1", conv1);
  m("bn1", bn1);
  for (size_t stage = 0; stage < layers.size(); ++stage)
    m("layer" + std::to_string(stage + 1), layers[stage]);
  m("fc", fc);
}

Tensor ResNet::forward(const Tensor& images) const {
  Tensor x = max_pool2d(relu(bn1(conv1(images))), 3, {.stride = 2, .padding = 1});
  for (const Sequential& layer : layers) x = layer(x);
  return fc(GlobalAvgPool2d::forward(x));
}

ResNet resnet18(int64_t classes) { return {ResNet::Block::basic, {2, 2, 2, 2}, classes}; }

ResNet resnet50_v1_5(int64_t classes) { return {ResNet::Block::bottleneck, {3, 4, 6, 3}, classes}; }

}  // namespace tandem::zoo
