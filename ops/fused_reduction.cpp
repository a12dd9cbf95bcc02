#include "tandem/ops/internal/fused_reduction.h"

#include "tandem/runtime/internal/prepare.h"

namespace tandem::detail {

FusedReduction FusedReduction::of(const Signature& call) {
  FusedReduction plain{&call.op, call.attrs, {call.inputs[0]}, {}};
  for (int i = 0; i < std::ssize(call.inputs); ++i)
    plain.operands.push_back(plain.before.load(i, call.inputs[i].dtype()));
  return plain;
}

std::vector<Spec> FusedReduction::operand_specs(std::span<const Spec> inputs) const {
  std::vector<Spec> specs;
  specs.reserve(operands.size());
  for (const int value : operands) {
    const Program::Step& step = before.steps[value];
    specs.push_back(step.kind == Program::Kind::load
                        ? inputs[step.input]
                        : before.layout.dense(step.dtype, before.layout.shape()));
  }
  return specs;
}

std::vector<Spec> FusedReduction::result_specs(std::span<const Spec> inputs) const {
  return output_specs({*op, operand_specs(inputs), attrs});
}

Key FusedReduction::key() const {
  return Key(reinterpret_cast<intptr_t>(op), attrs.key(), before.key(), operands,
             after ? after->key() : Key());
}

std::string FusedReduction::text() const {
  Program shown = before;
  shown.outputs.insert(shown.outputs.begin(), operands.begin(), operands.end());
  return shown.text() + "\n  " + op->name + (after ? after->text() : "");
}

}  // namespace tandem::detail
