// Howard et al., 2017.
#include "tandem/models/zoo/classifiers.h"
#include "tandem/models/zoo/internal/notation.h"
#include "tandem/ops/activation.h"

namespace tandem::zoo {
namespace {

using namespace notation;

Layer activated(const Layer& layer) { return chain({layer, norm(), mapped(relu6)}); }

Layer block(int64_t width, int64_t stride = 1) {
  return chain({activated(depthwise(3, stride, stride == 1 ? same : Padding({0, 1, 0, 1}))),
                activated(conv(width, 1))});
}

}  // namespace

nn::AnyModule mobilenet(int64_t classes) {
  const Layer features = chain({activated(conv(32, 3, {.stride = 2})), block(64), block(128, 2),
                                block(128), block(256, 2), block(256), block(512, 2),
                                repeat(5, block(512)), block(1024, 2), block(1024)});
  return build(chain({named("features", features), global_avg_pool(), dropout(0.001),
                      named("fc", dense(classes))}),
               3);
}

}  // namespace tandem::zoo
