// What every elementwise op shares, and the short way for a user to define one.
#pragma once

#include <utility>

#include "tandem/runtime/dispatch.h"
#include "tandem/runtime/scalar.h"

namespace tandem {

/// The inputs' broadcast shape, in the memory order of the first input that has all of it.
Spec elementwise_spec(const Signature& call, DType dtype);

/// The shape rule of an op whose inputs and output share one float dtype.
std::vector<Spec> float_elementwise_shape(const Signature& call);

namespace detail {

template <class Function, class Out, class In, size_t... Index>
void scalar_loop(const void* const* inputs, void* output, int64_t count) {
  const std::array<const In*, sizeof...(Index)> in{static_cast<const In*>(inputs[Index])...};
  auto* out = static_cast<Out*>(output);
  for (int64_t i = 0; i < count; ++i) out[i] = static_cast<Out>(Function{}(in[Index][i]...));
}

/// A routine that applies `Function` to `Arity` inputs of type In.
template <class Function, size_t Arity, class Out, class In = Out>
constexpr Routine scalar_routine() {
  return []<size_t... Index>(std::index_sequence<Index...>) {
    return &scalar_loop<Function, Out, In, Index...>;
  }(std::make_index_sequence<Arity>{});
}

/// `operand` as a tensor of `dtype`.
Tensor to_tensor(const Operand& operand, DType dtype, const char* op);

/// The dtype of a result from these operands; docs/tensors.md has the rules.
DType result_dtype(std::initializer_list<const Operand*> operands);

}  // namespace detail

/// A float op of `Arity` inputs from a captureless scalar function. It broadcasts and fuses like a
/// built-in one. Keep the result in a static, because an op is known by its address. To run on a
/// GPU it needs an `expression` too, such as "hypot(a, b)".
template <size_t Arity, class Function>
constexpr Op elementwise_op(const char* name, Function /*function*/,
                            GradientRule gradient = nullptr, const char* expression = nullptr) {
  static_assert(std::is_empty_v<Function>, "the function cannot capture; pass values as inputs");
  return {.name = name,
          .shape =
              [](const Signature& call) {
                if (call.inputs.size() != Arity) {
                  throw Error(std::string(call.op.name) + ": pass " + std::to_string(Arity) +
                              " inputs, not " + std::to_string(call.inputs.size()));
                }
                return float_elementwise_shape(call);
              },
          .elementwise = true,
          .gradient = gradient,
          .routine =
              [](DType input, DType /*output*/) {
                return input == f64 ? detail::scalar_routine<Function, Arity, double>()
                                    : detail::scalar_routine<Function, Arity, float>();
              },
          .expression = expression};
}

}  // namespace tandem
