// Elementwise work inside a matmul or a convolution.
#pragma once

#include <optional>

#include "tandem/ops/internal/program.h"

namespace tandem::detail {

/// The most inputs of a call that has a Program.
inline constexpr size_t max_fused_inputs = 28;

/// The payload of such a call. Its inputs are the op's own, and then those that the programs load.
struct Fusion {
  bool has_bias = false;
  std::optional<Program> prologue = {};  ///< From input 0, it gives what the op reads in its place.
  std::optional<Program> epilogue = {};  ///< Gives the output. Its input 0 is the op's result.

  /// An op that reads a convolution's output, and then the call's last inputs. Its outputs follow
  /// the convolution's.
  struct Reduction {
    const Op* op;
    Attrs attrs;
    size_t first_input;

    std::vector<Spec> input_specs(const Spec& output, std::span<const Spec> inputs) const;
  };
  std::optional<Reduction> reduction = {};

  /// For a call with this many inputs, whether or not it has the payload.
  static Fusion of(const Attrs& attrs, size_t inputs);

  Key key() const;
  std::string text() const;
};

/// Checks the bias and the programs' inputs.
void check_fusion(const Signature& call, const Spec& output);

/// Checks the same, and gives `output` and then those of the reduction.
std::vector<Spec> fused_outputs(const Signature& call, const Spec& output);

/// Whether `operand`, broadcast against `value`, has one value for each index of `axis`.
bool is_per_channel(const Spec& operand, const Spec& value, int axis);

/// Lets a kernel recognise the first steps of a program, which it has quicker code for.
class StepMatcher {
 public:
  enum class Operand : uint8_t { per_channel, number, like_output };

  /// `inputs[0]` is the value that the steps start from, as the kernel has it.
  StepMatcher(Program program, std::vector<Spec> inputs, int channel_axis);
  /// For the bias and the epilogue of a contraction.
  explicit StepMatcher(const KernelRequest& request);

  /// Takes the next step if it is `op`, alone reads the value so far, and loads its other operands,
  /// which are contiguous and of this kind. Sets `inputs` to those.
  bool take(const Op& op, Operand kind = {}, std::initializer_list<int*> inputs = {});

  /// The steps that are left, if any, with the value so far as input 0.
  std::optional<Program> rest() const;
  /// Of the value so far, in the program.
  DType dtype() const { return program_.steps[value_].dtype; }
  const std::vector<Spec>& inputs() const { return inputs_; }
  /// Whether no step but one reads this input.
  bool is_read_once(int input) const;

 private:
  bool suits(const Program::Step& operand, Operand kind) const;

  Program program_;
  std::vector<Spec> inputs_;
  int channel_axis_;
  int value_;
};

}  // namespace tandem::detail
