// Two small classifiers for images, by default grey and 28x28. They return logits.
#pragma once

#include "tandem/models/nn/sequential.h"
#include "tandem/ops/window.h"

namespace tandem::zoo {

nn::Sequential mlp(int64_t classes = 10, Size2d image = 28, int64_t channels = 1);
nn::Sequential cnn(int64_t classes = 10, Size2d image = 28, int64_t channels = 1);

}  // namespace tandem::zoo
