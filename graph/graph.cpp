#include "tandem/graph/graph.h"

namespace tandem {

ValueId Graph::add_value(const Spec& spec) {
  values.push_back(spec);
  return static_cast<ValueId>(values.size()) - 1;
}

std::vector<Spec> Graph::specs_of(std::span<const ValueId> ids) const {
  std::vector<Spec> specs;
  specs.reserve(ids.size());
  for (const ValueId id : ids) specs.push_back(values[id]);
  return specs;
}

}  // namespace tandem
