// Image classifiers with the structures of Keras's applications. They return logits.
#pragma once

#include "tandem/models/nn/sequential.h"
#include "tandem/ops/window.h"

namespace tandem::zoo {

/// With torchvision's tensor names. The first dense layer's width follows from `image`.
nn::AnyModule vgg16(int64_t classes = 1000, Size2d image = 224);
nn::AnyModule vgg19(int64_t classes = 1000, Size2d image = 224);

nn::AnyModule mobilenet(int64_t classes = 1000);
nn::AnyModule xception(int64_t classes = 1000);

/// These take sides of 75 or more.
nn::AnyModule inception_v3(int64_t classes = 1000);
nn::AnyModule inception_resnet_v2(int64_t classes = 1000);

nn::AnyModule nasnet_mobile(int64_t classes = 1000);
nn::AnyModule nasnet_large(int64_t classes = 1000);

}  // namespace tandem::zoo
