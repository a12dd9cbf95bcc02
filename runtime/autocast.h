// Mixed precision: the dtype that matmuls and convolutions run in, whatever their operands have.
#pragma once

#include <optional>

#include "tandem/runtime/dtype.h"
#include "tandem/runtime/scoped.h"

namespace tandem {

/// While it lives, this thread's matmuls and convolutions round their f16, bf16 and f32 operands
/// to `dtype`, and give that dtype. Other ops follow their inputs, so activations stay in 16 bits,
/// while f32 weights keep f32 gradients. It is part of a trace's key, and may open inside a trace.
class Autocast {
 public:
  /// f16, bf16 or f32; or nothing, which suspends an outer scope.
  explicit Autocast(std::optional<DType> dtype);

 private:
  detail::Override<std::optional<DType>> dtype_;
};

std::optional<DType> autocast_dtype();

}  // namespace tandem
