#include "tandem/models/zoo/small.h"

#include "tandem/models/nn/layers.h"

namespace tandem::zoo {

using namespace nn;

Sequential mlp(int64_t classes, Size2d image, int64_t channels) {
  return {Flatten(), Linear(channels * image.height * image.width, 128), ReLU(),
          Linear(128, classes)};
}

Sequential cnn(int64_t classes, Size2d image, int64_t channels) {
  const Conv2dOptions same{.padding = 1, .bias = false, .init = init::glorot_uniform};
  const int64_t features = 64 * (image.height / 4) * (image.width / 4);
  // clang-format off
  return {Conv2d(channels, 32, 3, same), BatchNorm2d(32), ReLU(), MaxPool2d(2),
          Conv2d(32, 64, 3, same), BatchNorm2d(64), ReLU(), MaxPool2d(2),
          Flatten(),
          Linear(features, 128, {.bias = false, .init = init::glorot_uniform}),
          BatchNorm1d(128), ReLU(),
          Linear(128, classes, {.init = init::glorot_uniform})};
  // clang-format on
}

}  // namespace tandem::zoo
