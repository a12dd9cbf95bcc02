#pragma once

#include <functional>
#include <string>

#include "tandem/runtime/tensor.h"

namespace tandem::bench {

/// A call that reaches one op, through its public function where it has one.
struct OpSample {
  TensorList inputs;
  std::function<Tensor(const TensorList&)> call;
  bool has_gradient = true;
};

/// A sample whose largest operand has about `elements`. Throws if the op has none.
OpSample sample_of(const std::string& name, int64_t elements);

}  // namespace tandem::bench
