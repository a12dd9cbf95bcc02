#pragma once

#include <vector>

#include "tandem/runtime/op.h"

namespace tandem {

using OpList = std::vector<const Op*>;

/// The built-in ops, but for control flow, convolution chains and the formulas' primitives.
OpList registered_ops();

/// Each family's source ends with its list.
namespace families {
OpList activations(), arithmetic(), comparisons(), math(), gammas(), bitwise(), products(),
    quantized(), convolutions(), pools(), norms(), reductions(), softmaxes(), sequences(),
    indexing(), joins(), views(), draws(), suppressions(), attentions(), decompositions(),
    spectra();
}  // namespace families

}  // namespace tandem
