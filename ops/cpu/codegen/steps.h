// An elementwise op on several vectors at once. A formula runs one primitive on all of them and
// then the next, so that no instruction waits for the one before it.
#pragma once

#include <functional>
#include <map>

#include "tandem/ops/cpu/codegen/lanes.h"

namespace tandem::codegen {

class Steps {
 public:
  struct Operands {
    std::span<const DType> dtypes;
    /// Makes an operand when it is first needed, so that they are not all held at once.
    std::function<Value(size_t operand, size_t vector)> at;
    std::span<const int> counts;  ///< By vector: the lanes that matter.
  };

  /// How many primitives the op is.
  int64_t length_of(const nests::Step& step);

  /// A 16-bit op is that of f32, rounded.
  void run(const Lanes& lanes, const Op& op, const Operands& operands, DType output,
           std::span<Value> results);

 private:
  /// What an op does with the bits of its float operands, from the least to the most.
  enum class Work : uint8_t {
    selects,   ///< Each result is one of them, 0, 1 or a whole part, with either sign.
    computes,  ///< A NaN that it gives is one of theirs, or the usual one.
    unknown,
  };

  Work work_of(const Op& op, size_t arity);
  const detail::Program& formula_of(const Op& op, size_t arity, DType dtype);
  void apply(const Lanes& lanes, const Op& op, const Operands& operands, DType output,
             std::span<Value> results);
  void expand(const Lanes& lanes, const Op& op, const Operands& operands, std::span<Value> results);

  std::map<std::pair<const Op*, DType>, detail::Program> formulas_;
};

}  // namespace tandem::codegen
