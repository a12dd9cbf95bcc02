// Simonyan and Zisserman, 2014.
#include "tandem/models/zoo/classifiers.h"
#include "tandem/models/zoo/internal/notation.h"
#include "tandem/ops/view.h"

namespace tandem::zoo {
namespace {

using namespace notation;

nn::AnyModule vgg(int late_convs, int64_t classes, Size2d image) {
  std::vector<Layer> features;
  for (const int64_t width : {64, 128, 256, 512, 512}) {
    for (int i = 0; i < (width < 256 ? 2 : late_convs); ++i)
      features.insert(features.end(), {conv(width, 3, {.bias = true}), relu()});
    features.push_back(max_pool(2, 2, valid));
  }
  const Layer flattened{[image](int64_t& channels) -> nn::AnyModule {
    channels *= (image.height / 32) * (image.width / 32);
    return nn::Flatten();
  }};
  // torchvision's numbers leave room for its dropout layers.
  const Layer head = chain({dense(4096), relu(), named("3", dense(4096)), named("4", relu()),
                            named("6", dense(classes))});
  return build(chain({named("features", chain(features)), flattened, named("classifier", head)}),
               3);
}

}  // namespace

nn::AnyModule vgg16(int64_t classes, Size2d image) { return vgg(3, classes, image); }

nn::AnyModule vgg19(int64_t classes, Size2d image) { return vgg(4, classes, image); }

}  // namespace tandem::zoo
