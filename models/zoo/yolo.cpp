#include "tandem/models/zoo/yolo.h"

#include "tandem/models/zoo/internal/notation.h"
#include "tandem/ops/activation.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/join.h"
#include "tandem/ops/view.h"

namespace tandem::zoo {
namespace {

using namespace notation;

// Batch norm has the epsilon of Darknet on a GPU, where its published weights were trained.
Layer unit(int64_t width, int64_t kernel, const ConvStyle& style = {}) {
  return chain({conv(width, kernel, style), norm({}),
                mapped([](const Tensor& x) { return leaky_relu(x, 0.1); })});
}

Layer stage(int64_t width, int64_t blocks) {
  const Layer residual = summed({identity(), chain({unit(width / 2, 1), unit(width, 3)})});
  return chain({unit(width, 3, {2, Padding2d(1, 0, 1, 0)}), repeat(blocks, residual)});
}

Layer five(int64_t width) {
  return chain({repeat(2, chain({unit(width, 1), unit(2 * width, 3)})), unit(width, 1)});
}

// Nearest neighbours, with the channels innermost, as convolutions have them.
Tensor doubled(const Tensor& x) {
  const int64_t batch = x.size(0), channels = x.size(1), rows = x.size(2), columns = x.size(3);
  const Tensor pixels = reshape(transpose(x, {0, 2, 3, 1}), {batch, rows, 1, columns, 1, channels});
  const Tensor repeated = broadcast_to(pixels, {batch, rows, 2, columns, 2, channels});
  return transpose(reshape(repeated, {batch, 2 * rows, 2 * columns, channels}), {0, 3, 1, 2});
}

struct LevelPlan {
  Layer neck;
  int64_t width;  // Of the output's first convolution.
};

Yolo assemble(const std::vector<Layer>& stages, const std::vector<LevelPlan>& levels,
              int64_t upsampled_width, int64_t classes) {
  Yolo model;
  std::vector<int64_t> skips;
  int64_t channels = 3;
  for (const Layer& layer : stages) {
    model.darknet.push_back(layer.make(channels));
    skips.push_back(channels);
  }
  for (const auto& [neck, width] : levels) {
    std::optional<nn::AnyModule> upsample;
    if (!model.levels.empty()) {
      upsample = chain({unit(upsampled_width, 1), mapped(doubled)}).make(channels);
      channels += skips.back();
      upsampled_width /= 2;
    }
    skips.pop_back();
    const nn::AnyModule made = neck.make(channels);
    const Layer output = chain({unit(width, 3), conv(3 * (5 + classes), 1, {.bias = true})});
    model.levels.push_back({upsample, made, build(output, channels)});
  }
  return model;
}

}  // namespace

void Yolo::members(nn::Members& m) {
  m("darknet", darknet);
  for (size_t i = 0; i < levels.size(); ++i) {
    m(fmt::format("upsample_{}", i), levels[i].upsample);
    m(fmt::format("conv_{}", i), levels[i].neck);
    m(fmt::format("output_{}", i), levels[i].output);
  }
}

std::vector<Tensor> Yolo::forward(const Tensor& images) const {
  detail::require_image("Yolo", images.spec());
  if (images.size(2) % 32 != 0 || images.size(3) % 32 != 0)
    fail("Yolo: got {}; the height and the width must be multiples of 32", images.spec());
  std::vector<Tensor> skips;
  skips.reserve(darknet.size());
  for (const nn::AnyModule& layers : darknet)
    skips.push_back(layers(skips.empty() ? images : skips.back()));
  std::vector<Tensor> outputs;
  Tensor x;
  for (const Level& level : levels) {
    x = level.upsample ? concat({(*level.upsample)(x), skips.back()}, 1) : skips.back();
    skips.pop_back();
    x = level.neck(x);
    outputs.push_back(level.output(x));
  }
  return outputs;
}

Yolo yolov3(int64_t classes) {
  return assemble({chain({unit(32, 3), stage(64, 1), stage(128, 2), stage(256, 8)}), stage(512, 8),
                   stage(1024, 4)},
                  {{five(512), 1024}, {five(256), 512}, {five(128), 256}}, 256, classes);
}

Yolo yolov3_tiny(int64_t classes) {
  const Layer halve = max_pool(2, 2, same);
  return assemble({chain({unit(16, 3), halve, unit(32, 3), halve, unit(64, 3), halve, unit(128, 3),
                          halve, unit(256, 3)}),
                   chain({halve, unit(512, 3), max_pool(2, 1, same), unit(1024, 3)})},
                  {{unit(256, 1), 512}, {identity(), 256}}, 128, classes);
}

}  // namespace tandem::zoo
