// Chollet, 2016.
#include "tandem/models/zoo/classifiers.h"
#include "tandem/models/zoo/internal/notation.h"

namespace tandem::zoo {
namespace {

using namespace notation;

Layer unit(int64_t width, const Layer& before = relu()) {
  return chain({before, separable(width, 3), norm()});
}

Layer halving(const Layer& first, int64_t width) {
  return summed({chain({conv(width, 1, {.stride = 2}), norm()}),
                 chain({first, unit(width), max_pool(3, 2, same)})});
}

}  // namespace

nn::AnyModule xception(int64_t classes) {
  const Layer entry_flow = chain({conv(32, 3, {2, valid}), norm(), relu(), conv(64, 3, {1, valid}),
                                  norm(), relu(), halving(unit(128, identity()), 128),
                                  halving(unit(256), 256), halving(unit(728), 728)});
  const Layer middle_flow = repeat(8, summed({identity(), repeat(3, unit(728))}));
  const Layer exit_flow =
      chain({halving(unit(728), 1024), unit(1536, identity()), unit(2048), relu()});
  return classifier(chain({entry_flow, middle_flow, exit_flow}), classes);
}

}  // namespace tandem::zoo
