#include "tandem/ops/internal/epilogue.h"

#include "tandem/ops/internal/attributes.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {

void check_epilogue(const Signature& call, const Spec& output, int64_t channels) {
  using enum EpilogueStep::Operand;
  const int64_t flags = call.attrs[0];
  if ((flags & Prologue::scale_shift_relu) != 0) {
    const Spec& image = call.inputs[0];
    for (const Spec& given : call.inputs.last(3)) {
      if (given != Spec(f32, {image.shape()[1]}))
        fail("{}: the prologue's operand {} does not suit {}", call.op.name, given, image);
    }
  }
  for (const EpilogueStep& step : epilogue_steps) {
    if ((flags & step.flag) == 0 || step.operand == none) continue;
    const Spec& given = call.inputs[epilogue_input(flags, step.flag)];
    if (step.operand == per_channel && given != Spec(output.dtype(), {channels}, output.device())) {
      fail("{}: the {} is {}, but the output is {}; pass {}[{}], one value per output channel",
           call.op.name, step.name, given, output, output.dtype(), channels);
    }
    if (step.operand == number &&
        (given.rank() != 0 || compute_dtype(given.dtype()) != compute_dtype(output.dtype())))
      fail("{}: {} takes one {}, not {}", call.op.name, step.name, output.dtype(), given);
    if (step.operand == like_output && given != output) {
      fail("{}: the {} {} is not laid out like the output {}", call.op.name, step.name, given,
           output);
    }
  }
}

}  // namespace tandem::detail
