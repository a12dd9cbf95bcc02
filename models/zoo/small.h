// Two small classifiers for grey images, 28x28 by default. They return logits.
#pragma once

#include "tandem/models/nn/sequential.h"
#include "tandem/ops/window.h"

namespace tandem::zoo {

nn::Sequential mlp(int64_t classes = 10, Size2d image = 28);
nn::Sequential cnn(int64_t classes = 10, Size2d image = 28);

}  // namespace tandem::zoo
