#include "tandem/ops/internal/fused.h"

#include "tandem/ops/internal/rules.h"

namespace tandem {
namespace {

std::vector<Spec> fused_shape(const Signature& call) {
  const Program& program = *call.attrs.as<FusedAttrs>().program;
  const Spec& layout = program.layout;
  for (const Spec& input : call.inputs) {
    if (broadcast_shapes(input.shape(), layout.shape()) != layout.shape()) {
      fail("fused: input {} does not broadcast to {}", input, layout.shape());
    }
  }
  std::vector<Spec> outputs;
  outputs.reserve(program.outputs.size());
  for (const int value : program.outputs) {
    outputs.push_back(layout.dense(program.steps[value - program.inputs].dtype, layout.shape()));
  }
  return outputs;
}

}  // namespace

Program Program::of(const Op& op, size_t inputs, const Spec& output) {
  const auto count = static_cast<int>(inputs);
  Step step{&op, {}, output.dtype()};
  for (int input = 0; input < count; ++input) step.operands.push_back(input);
  return {count, {step}, {count}, output};
}

constinit const Op ops::fused{.name = "fused",
                              .shape = fused_shape,
                              .reads_slice = [](const Attrs&, size_t) { return true; },
                              .flops =
                                  [](const Signature& call, const Spec& output) {
                                    return output.numel() *
                                           std::ssize(call.attrs.as<FusedAttrs>().program->steps);
                                  }};

}  // namespace tandem
