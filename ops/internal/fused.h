// The op that elementwise fusion makes: a short straight-line program of elementwise ops, run in
// one pass over memory. Each step rounds as it would alone.
#pragma once

#include <vector>

#include "tandem/runtime/op.h"

namespace tandem {
namespace detail {

/// Values are numbered with the inputs first, then one for each step.
struct Program {
  struct Step {
    const Op* op;
    std::vector<int> operands;
    DType dtype;
  };

  /// One op on `inputs` inputs.
  static Program of(const Op& op, size_t inputs, const Spec& output);

  int inputs = 0;
  std::vector<Step> steps;
  std::vector<int> outputs;  ///< Distinct steps' values.
  Spec layout;               ///< The shape and strides of every step.
};

}  // namespace detail

using detail::Program;

/// The attributes of ops::fused. Its graph node keeps the program alive.
struct FusedAttrs {
  const Program* program;
};

namespace ops {
extern const Op fused;
}  // namespace ops

}  // namespace tandem
