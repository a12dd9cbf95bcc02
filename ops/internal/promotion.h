// Promotion at the entry of the built-in elementwise functions.
#pragma once

#include "tandem/ops/elementwise.h"
#include "tandem/ops/internal/rules.h"

namespace tandem::detail {

enum class Needs : uint8_t { any_dtype, floats };

inline DType at_least(Needs needs, DType dtype) {
  return needs == Needs::floats && !is_float(dtype) ? f32 : dtype;
}

/// How a C++ number meets a 16-bit tensor. Arithmetic takes it in f32, and rounds only its result.
/// An op that compares or selects takes it as the tensor would hold it.
enum class Numbers : uint8_t { rounded, in_f32 };

inline Tensor to_operand(const Operand& x, DType dtype, Numbers numbers, const Op& op) {
  const bool stays_wide = numbers == Numbers::in_f32 && x.tensor() == nullptr;
  return to_tensor(x, stays_wide ? compute_dtype(dtype) : dtype, op.name);
}

Tensor apply_promoted(const Op& op, const Operand& a, const Operand& b, Needs needs,
                      Numbers numbers, const Attrs& attrs);

template <Numbers Taken = Numbers::rounded>
Tensor apply_binary(const Op& op, const Operand& a, const Operand& b,
                    Needs needs = Needs::any_dtype, const Attrs& attrs = no_attrs) {
  const Tensor* left = a.tensor();
  const Tensor* right = b.tensor();
  if (left != nullptr && right != nullptr && at_least(needs, left->dtype()) == right->dtype() &&
      left->dtype() == right->dtype()) {
    return apply(op, {*left, *right}, attrs);
  }
  return apply_promoted(op, a, b, needs, Taken, attrs);
}

inline Tensor apply_arithmetic(const Op& op, const Operand& a, const Operand& b,
                               Needs needs = Needs::any_dtype) {
  return apply_binary<Numbers::in_f32>(op, a, b, needs);
}

/// Integers and bools become f32 first.
inline Tensor apply_to_floats(const Op& op, const Tensor& x) {
  return is_float(x.dtype()) ? apply(op, {x}) : apply(op, {cast(x, f32)});
}

/// The shape rule of an op whose inputs and output share any one dtype.
inline std::vector<Spec> same_dtype_shape(const Signature& call) {
  for (const Spec& input : call.inputs) require_same_dtype(call.op.name, call.inputs[0], input);
  return {elementwise_spec(call, call.inputs[0].dtype())};
}

/// The same for any dtype but bool. Beside 16-bit inputs, a 0-d f32 is a number.
inline std::vector<Spec> numeric_shape(const Signature& call) {
  const auto is_number = [](const Spec& x) { return x.rank() == 0 && x.dtype() == f32; };
  const auto found = std::ranges::find_if_not(call.inputs, is_number);
  const Spec& first = found == call.inputs.end() ? call.inputs[0] : *found;
  if (first.dtype() == boolean)
    fail("{}: got {}, but needs numbers; cast it, or use the logical ops", call.op.name, first);
  for (const Spec& input : call.inputs) {
    if (!is_number(input) || compute_dtype(first.dtype()) != f32)
      require_same_dtype(call.op.name, first, input);
  }
  return {elementwise_spec(call, first.dtype())};
}

inline std::vector<Spec> float_numeric_shape(const Signature& call) {
  for (const Spec& input : call.inputs) require_float(call.op.name, input);
  return numeric_shape(call);
}

}  // namespace tandem::detail
