// Promotion at the entry of the built-in elementwise functions.
#pragma once

#include "tandem/ops/elementwise.h"
#include "tandem/ops/internal/rules.h"

namespace tandem::detail {

enum class Needs : uint8_t { any_dtype, floats };

inline DType at_least(Needs needs, DType dtype) {
  return needs == Needs::floats && !is_float(dtype) ? f32 : dtype;
}

inline Tensor apply_binary(const Op& op, const Operand& a, const Operand& b,
                           Needs needs = Needs::any_dtype) {
  const Tensor* left = a.tensor();
  const Tensor* right = b.tensor();
  if (left != nullptr && right != nullptr && at_least(needs, left->dtype()) == right->dtype() &&
      left->dtype() == right->dtype()) {
    return apply(op, {*left, *right});
  }
  const DType dtype = at_least(needs, result_dtype({&a, &b}));
  return apply(op, {to_tensor(a, dtype, op.name), to_tensor(b, dtype, op.name)});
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

inline std::vector<Spec> numeric_shape(const Signature& call) {
  if (call.inputs[0].dtype() == boolean) {
    fail("{}: got {}, but needs numbers; cast it, or use the logical ops", call.op.name,
         call.inputs[0]);
  }
  return same_dtype_shape(call);
}

constexpr Op builtin_elementwise(const char* name, ShapeRule shape, ReadsByInput reads,
                                 GradientRule gradient) {
  return {.name = name, .shape = shape, .elementwise = true, .gradient = gradient, .reads = reads};
}

/// A float op of one input, whose gradient is `Derivative{}(upstream, input)`.
template <class Derivative>
constexpr Op from_input(const char* name, Derivative /*derivative*/) {
  return builtin_elementwise(
      name, float_elementwise_shape, {reads_input(0)},
      [](GradientCall& call) { call.set(0, Derivative{}(call.upstream(), call.input(0))); });
}

/// A float op of one input, whose gradient is `Derivative{}(upstream, output)`.
template <class Derivative>
constexpr Op from_output(const char* name, Derivative /*derivative*/) {
  return builtin_elementwise(
      name, float_elementwise_shape, {reads_output()},
      [](GradientCall& call) { call.set(0, Derivative{}(call.upstream(), call.output())); });
}

}  // namespace tandem::detail
