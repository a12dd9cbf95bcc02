// The steps that a contraction may finish with, as the elementwise ops that they stand for.
#pragma once

#include <bit>

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/attributes.h"

namespace tandem::detail {

struct EpilogueStep {
  /// What the step takes besides the sum so far.
  enum class Operand : uint8_t { none, per_channel, number, like_output };

  int64_t flag;
  const char* name;
  const Op* op;
  Operand operand;
};

/// In the order in which they apply.
inline constexpr auto epilogue_steps = std::to_array<EpilogueStep>({
    {Epilogue::bias, "bias", &ops::add, EpilogueStep::Operand::per_channel},
    {Epilogue::scale, "scale", &ops::multiply, EpilogueStep::Operand::per_channel},
    {Epilogue::shift, "shift", &ops::add, EpilogueStep::Operand::per_channel},
    {Epilogue::residual, "residual", &ops::add, EpilogueStep::Operand::like_output},
    {Epilogue::relu, "relu", &ops::relu, EpilogueStep::Operand::none},
    {Epilogue::leaky_relu, "leaky_relu", &ops::leaky_relu, EpilogueStep::Operand::number},
    {Epilogue::cap, "cap", &ops::minimum, EpilogueStep::Operand::number},
    {Epilogue::skip, "skip", &ops::add, EpilogueStep::Operand::like_output},
});

/// Which input of a contraction with these `flags` is the operand of the step `flag`.
constexpr int epilogue_input(int64_t flags, int64_t flag) {
  return 2 + std::popcount(static_cast<uint64_t>(flags & (flag - 1) & ~Epilogue::relu));
}

/// Checks the operands that a contraction's flags announce.
void check_epilogue(const Signature& call, const Spec& output, int64_t channels);

}  // namespace tandem::detail
