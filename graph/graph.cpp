#include "tandem/graph/graph.h"

namespace tandem {

ValueId Graph::add_value(const Spec& spec) {
  values.push_back(spec);
  return static_cast<ValueId>(values.size()) - 1;
}

}  // namespace tandem
