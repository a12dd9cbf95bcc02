// Inception v3 (Szegedy et al., 2015) and Inception-ResNet v2 (Szegedy et al., 2016).
#include "tandem/models/zoo/classifiers.h"
#include "tandem/models/zoo/internal/notation.h"
#include "tandem/ops/arithmetic.h"

namespace tandem::zoo {
namespace {

using namespace notation;

Layer unit(int64_t width, Size2d kernel, const ConvStyle& style = {}) {
  return chain({conv(width, kernel, style),
                norm({.eps = keras_norm.eps, .momentum = keras_norm.momentum, .scale = false}),
                relu()});
}

Layer halving(int64_t width) { return unit(width, 3, {2, valid}); }
Layer halving_pool() { return max_pool(3, 2, valid); }
Layer pooled(int64_t width) { return chain({avg_pool(3, 1, same), unit(width, 1)}); }

Layer stem() {
  return chain({halving(32), unit(32, 3, {1, valid}), unit(64, 3), halving_pool(), unit(80, 1),
                unit(192, 3, {1, valid}), halving_pool()});
}

// The blocks and the reductions are named for the side that they take from a 299x299 image.
Layer block35(int64_t direct, int64_t pool) {
  return joined({unit(direct, 1), chain({unit(48, 1), unit(64, 5)}),
                 chain({unit(64, 1), unit(96, 3), unit(96, 3)}), pooled(pool)});
}

Layer reduction35(int64_t first, int64_t width, int64_t last) {
  return joined(
      {halving(384), chain({unit(first, 1), unit(width, 3), halving(last)}), halving_pool()});
}

Layer block17(int64_t c) {
  return joined(
      {unit(192, 1), chain({unit(c, 1), unit(c, {1, 7}), unit(192, {7, 1})}),
       chain({unit(c, 1), unit(c, {7, 1}), unit(c, {1, 7}), unit(c, {7, 1}), unit(192, {1, 7})}),
       pooled(192)});
}

Layer block8() {
  const Layer both_ways = joined({unit(384, {1, 3}), unit(384, {3, 1})});
  return joined({unit(320, 1), chain({unit(384, 1), both_ways}),
                 chain({unit(448, 1), unit(384, 3), both_ways}), pooled(192)});
}

Layer residual(int64_t width, double scale, std::vector<Layer> branches,
               const Layer& after = relu()) {
  const Layer scaled = mapped([scale](const Tensor& x) { return x * scale; });
  const Layer change = chain({joined(std::move(branches)), conv(width, 1, {.bias = true}), scaled});
  return chain({summed({identity(), change}), after});
}

}  // namespace

nn::AnyModule inception_v3(int64_t classes) {
  const Layer reduction17 = joined(
      {chain({unit(192, 1), halving(320)}),
       chain({unit(192, 1), unit(192, {1, 7}), unit(192, {7, 1}), halving(192)}), halving_pool()});
  return classifier(chain({stem(), block35(64, 32), block35(64, 64), block35(64, 64),
                           reduction35(64, 96, 96), block17(128), block17(160), block17(160),
                           block17(192), reduction17, block8(), block8()}),
                    classes);
}

nn::AnyModule inception_resnet_v2(int64_t classes) {
  const std::vector at35{unit(32, 1), chain({unit(32, 1), unit(32, 3)}),
                         chain({unit(32, 1), unit(48, 3), unit(64, 3)})};
  const std::vector at17{unit(192, 1), chain({unit(128, 1), unit(160, {1, 7}), unit(192, {7, 1})})};
  const std::vector at8{unit(192, 1), chain({unit(192, 1), unit(224, {1, 3}), unit(256, {3, 1})})};
  const Layer reduction17 =
      joined({chain({unit(256, 1), halving(384)}), chain({unit(256, 1), halving(288)}),
              chain({unit(256, 1), unit(288, 3), halving(320)}), halving_pool()});
  return classifier(chain({stem(), block35(96, 64), repeat(10, residual(320, 0.17, at35)),
                           reduction35(256, 256, 384), repeat(20, residual(1088, 0.1, at17)),
                           reduction17, repeat(9, residual(2080, 0.2, at8)),
                           residual(2080, 1, at8, identity()), unit(1536, 1)}),
                    classes);
}

}  // namespace tandem::zoo
