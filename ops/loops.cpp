#include "tandem/ops/internal/loops.h"

namespace tandem {

Loops::Loops(const Shape& shape, const Dims& order, const std::vector<Strides>& operands)
    : strides_(operands.size()) {
  for (int position = order.size() - 1; position >= 0; --position) {
    const int64_t axis = order[position];
    count_ *= shape[axis];
    if (shape[axis] == 1) continue;
    bool merges = !sizes_.empty();
    for (size_t i = 0; i < operands.size() && merges; ++i) {
      merges = operands[i][axis] == strides_[i].back() * sizes_.back();
    }
    if (merges) {
      sizes_[sizes_.size() - 1] *= shape[axis];
      continue;
    }
    sizes_.push_back(shape[axis]);
    for (size_t i = 0; i < operands.size(); ++i) strides_[i].push_back(operands[i][axis]);
  }
  while (sizes_.size() < 2) {
    sizes_.push_back(1);
    for (Strides& strides : strides_) strides.push_back(0);
  }
}

}  // namespace tandem
