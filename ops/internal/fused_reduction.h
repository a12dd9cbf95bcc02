// A reduction with the elementwise work on either side of it, as a payload of ops::fused.
#pragma once

#include <optional>

#include "tandem/ops/internal/program.h"

namespace tandem::detail {

/// The call's outputs are the op's results, then those of `before`, and then those of `after`.
struct FusedReduction {
  /// Of `before`, its loads and outputs together; and of `after`, each.
  static constexpr size_t most_accesses = 14;

  /// A call of the op, with nothing fused.
  static FusedReduction of(const Signature& call);

  /// These are the op's own, in a call with such inputs.
  std::vector<Spec> operand_specs(std::span<const Spec> inputs) const;
  std::vector<Spec> result_specs(std::span<const Spec> inputs) const;

  Key key() const;
  std::string text() const;

  const Op* op;
  Attrs attrs;
  /// Runs on each element that is reduced. It may have no outputs.
  Program before;
  /// For each of the op's inputs, a value of `before`. A load gives that input as it is.
  std::vector<int> operands;
  /// Runs on each result. Its inputs are the op's results, followed by the call's inputs.
  std::optional<Program> after = {};
};

}  // namespace tandem::detail
