// The dispatcher, which every op call goes through.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "tandem/runtime/op.h"
#include "tandem/runtime/scopes.h"

namespace tandem {

/// Runs `op`, or hands it to the tracer, and tells the tapes. Fills each of `outputs`.
void dispatch(const Op& op, Inputs inputs, const Attrs& attrs, std::span<Tensor> outputs);

inline Tensor apply(const Op& op, Inputs inputs, const Attrs& attrs = no_attrs) {
  Tensor output;
  dispatch(op, inputs, attrs, {&output, 1});
  return output;
}

namespace detail {
/// `dispatch` for one output, compiled for one input and for two.
template <size_t Arity>
Tensor apply_fixed(const Op& op, const TensorRef* inputs, const Attrs& attrs);
}  // namespace detail

inline Tensor apply(const Op& op, std::initializer_list<TensorRef> inputs,
                    const Attrs& attrs = no_attrs) {
  if (inputs.size() == 1) return detail::apply_fixed<1>(op, inputs.begin(), attrs);
  if (inputs.size() == 2) return detail::apply_fixed<2>(op, inputs.begin(), attrs);
  return apply(op, Inputs(inputs.begin(), inputs.size()), attrs);
}

/// For an op with N outputs.
template <size_t N>
std::array<Tensor, N> apply(const Op& op, std::initializer_list<TensorRef> inputs,
                            const Attrs& attrs = no_attrs) {
  std::array<Tensor, N> outputs;
  dispatch(op, Inputs(inputs.begin(), inputs.size()), attrs, outputs);
  return outputs;
}

/// Running totals for this thread.
struct DispatchCounts {
  int64_t ops = 0;      ///< Run eagerly or traced, views included.
  int64_t kernels = 0;  ///< Run by either executor, packing included.
};
DispatchCounts dispatch_counts();

}  // namespace tandem
