#include "tandem/models/zoo/resnet.h"

#include "tandem/models/zoo/internal/notation.h"
#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/reduce.h"

namespace tandem::zoo {
namespace {

using namespace nn;
using enum ResNetOptions::Block;
using enum ResNetOptions::Origin;
using Top = ResNetOptions::Top;

Conv2d conv_for(const ResNetOptions& options, int64_t in, int64_t out, int64_t size,
                int64_t stride = 1) {
  const init::Initializer init = options.origin == torchvision ? init::he_normal_fan_out
                                 : options.origin == keras     ? init::he_normal
                                                               : init::glorot_uniform;
  Conv2d layer(in, out, size, {.stride = stride, .padding = size / 2, .bias = false, .init = init});
  if (options.origin != torchvision) layer.bias.emplace(init::constant({out}, 0, f32));
  return layer;
}

BatchNorm2d batch_norm_for(const ResNetOptions& options, int64_t channels) {
  if (options.origin == torchvision) return BatchNorm2d(channels);
  return BatchNorm2d(channels,
                     {.eps = options.origin == keras ? 1.001e-5 : notation::keras_norm.eps,
                      .momentum = notation::keras_norm.momentum});
}

int64_t expansion(const ResNetOptions& options) { return options.block == basic ? 1 : 4; }

struct ResidualBlock : Module<ResidualBlock> {
  ResidualBlock(const ResNetOptions& options, int64_t in, int64_t width, int64_t stride) {
    const int64_t out = width * expansion(options);
    const int64_t early = options.origin == torchvision ? 1 : stride;
    if (options.block == basic) {
      convs = {conv_for(options, in, width, 3, stride), conv_for(options, width, out, 3)};
    } else {
      convs = {conv_for(options, in, width, 1, early),
               conv_for(options, width, width, 3, stride / early),
               conv_for(options, width, out, 1)};
    }
    for (const Conv2d& layer : convs)
      norms.push_back(batch_norm_for(options, layer.weight.shape()[0]));
    // At full scale, each untrained block would double the variance, and overflow f16.
    if (options.origin == keras) norms.back().weight.emplace(init::constant({out}, 0.2, f32));
    if (stride != 1 || in != out)
      downsample = Sequential{conv_for(options, in, out, 1, stride), batch_norm_for(options, out)};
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

ResNet::ResNet(const ResNetOptions& options)
    : options(options), conv1(conv_for(options, 3, 64, 7, 2)), bn1(batch_norm_for(options, 64)) {
  if (options.top == Top::logits) fc.emplace(512 * expansion(options), options.classes);
  if (options.origin == tensorflow) conv1.same_padding = true;
  int64_t channels = 64;
  for (size_t stage = 0; stage < layers.size(); ++stage) {
    const int64_t width = int64_t{64} << stage;
    for (int i = 0; i < options.depths[stage]; ++i) {
      layers[stage].layers.emplace_back(
          ResidualBlock(options, channels, width, stage > 0 && i == 0 ? 2 : 1));
      channels = width * expansion(options);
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
  Tensor x = max_pool2d(relu(bn1(conv1(images))), 3,
                        {.stride = 2, .padding = options.origin == tensorflow ? 0 : 1});
  for (const Sequential& layer : layers) x = layer(x);
  x = options.top == Top::maximum ? max(x, {2, 3})
                                  : mean(x, {2, 3}, options.top == Top::feature_map);
  return fc ? (*fc)(x) : x;
}

ResNet resnet18(int64_t classes) { return ResNet({torchvision, basic, {2, 2, 2, 2}, classes}); }

ResNet resnet50_v1_5(int64_t classes) { return ResNet({.classes = classes}); }

ResNet resnet50(int64_t classes) { return ResNet({.origin = keras, .classes = classes}); }

ResNet resnet152(int64_t classes) { return ResNet({keras, bottleneck, {3, 8, 36, 3}, classes}); }

}  // namespace tandem::zoo
