#include "tandem/ops/elementwise.h"

#include "tandem/ops/internal/promotion.h"

namespace tandem {

Spec elementwise_spec(const Signature& call, DType dtype) {
  Shape shape;
  for (const Spec& input : call.inputs) {
    const std::optional<Shape> joint = broadcast_shapes(shape, input.shape());
    if (!joint) {
      fail("{}: cannot broadcast {} with {}; from the right, sizes must match or be 1",
           call.op.name, Spec(call.inputs[0].dtype(), shape), input);
    }
    shape = *joint;
  }
  for (const Spec& input : call.inputs) {
    if (input.shape() == shape && !input.is_broadcast()) return input.dense(dtype, shape);
  }
  return {dtype, shape, call.inputs[0].device()};
}

std::vector<Spec> float_elementwise_shape(const Signature& call) {
  for (const Spec& input : call.inputs) {
    detail::require_float(call.op.name, input);
    detail::require_same_dtype(call.op.name, call.inputs[0], input);
  }
  return {elementwise_spec(call, call.inputs[0].dtype())};
}

namespace detail {

Tensor to_tensor(const Operand& operand, DType dtype, const char* op) {
  return operand.tensor() != nullptr ? cast(*operand.tensor(), dtype)
                                     : operand.scalar().to_tensor(dtype, op);
}

DType result_dtype(std::initializer_list<const Operand*> operands) {
  DType dtype = boolean;
  for (const Operand* operand : operands) {
    if (operand->tensor() != nullptr) dtype = promote_types(dtype, operand->tensor()->dtype());
  }
  for (const Operand* operand : operands) {
    if (operand->tensor() == nullptr) dtype = operand->scalar().promote_with(dtype);
  }
  return dtype;
}

Tensor apply_promoted(const Op& op, const Operand& a, const Operand& b, Needs needs,
                      Numbers numbers, const Attrs& attrs) {
  const DType dtype = at_least(needs, result_dtype({&a, &b}));
  return apply(op, {to_operand(a, dtype, numbers, op), to_operand(b, dtype, numbers, op)}, attrs);
}

}  // namespace detail
}  // namespace tandem
