// Straight-line code on the elements of an index space. It is the one form of fused work: an op's
// body, a group of elementwise ops, and the prologue and epilogue of a contraction.
#pragma once

#include <vector>

#include "tandem/runtime/op.h"

namespace tandem::detail {

/// The most operands of a step.
inline constexpr size_t max_arity = 8;

/// Each step defines one value, known by its index, and rounds it as that op would alone.
struct Program {
  enum class Kind : uint8_t { load, number, op };

  struct Step {
    Kind kind;
    DType dtype;
    const Op* op = nullptr;
    std::vector<int> operands = {};
    int input = 0;  ///< A load reads this input of its call, broadcast to the layout.
    double number = 0;
  };

  /// Gives input 0, and is there to be added to.
  static Program identity(const Spec& value);
  /// One op on all the inputs.
  static Program of(const Op& op, std::span<const Spec> inputs, const Spec& output);
  /// The payload of the call, or else its one elementwise op.
  static Program of(const KernelRequest& request);

  // These give the value. An input is loaded only once.
  int load(int input, DType dtype);
  int number(double value, DType dtype);
  int apply(const Op& op, std::vector<int> operands, DType dtype);

  /// The load of this input, or else the count of steps.
  int value_of(int input) const;
  /// Those of the call that it loads, in the order of the steps.
  std::vector<int> loaded_inputs() const;
  int64_t op_count() const;
  /// For each value, how often it is an output, or an operand of a step that an output needs.
  std::vector<int> read_counts() const;

  /// Without the steps that no output needs, and with its body in place of each op that `expands`.
  Program rewritten(bool (*expands)(const Op&) = nullptr) const;

  Key key() const;
  /// `first_input` names input 0.
  std::string text(const char* first_input = "in0") const;

  Spec layout;  ///< The index space, and the memory order of the outputs.
  std::vector<Step> steps = {};
  std::vector<int> outputs = {};  ///< Distinct values, none of them a load or a number.
};

/// Throws unless the inputs that it loads, from `first` on, broadcast to its layout.
void require_inputs(const Signature& call, const Program& program, int first = 0);

}  // namespace tandem::detail

namespace tandem::ops {
/// Runs its payload: a Program, in one pass over memory, on the CPU a nests::Procedure, or on a
/// device a FusedReduction.
extern const Op fused;
}  // namespace tandem::ops
