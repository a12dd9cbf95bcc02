// The one door that every op call goes through.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "tandem/runtime/op.h"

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

/// Pauses this thread's tapes while it lives. A tape opened inside it still records.
class NoGrad {
 public:
  NoGrad();
  ~NoGrad();
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;

 private:
  uint64_t paused_before_;
};

/// Adds `name` to the path of the ops traced or profiled while it lives, as in `layer1/0/conv1`.
class NameScope {
 public:
  explicit NameScope(std::string_view name);
  ~NameScope();
  NameScope(const NameScope&) = delete;
  NameScope& operator=(const NameScope&) = delete;

 private:
  std::string* path_;
  size_t length_before_ = 0;
};

/// Whether this thread is inside a trace.
bool is_tracing();
/// `x` with values that the host can read, also in a trace. There it must be one of the traced
/// function's own arguments, and the trace is reused only for these values.
Tensor specialize(const Tensor& x);

/// Whether a trace or a profiler wants this thread's NameScopes.
bool wants_names();

/// Running totals for this thread.
struct DispatchCounts {
  int64_t ops = 0;      ///< Run eagerly or traced, views included.
  int64_t kernels = 0;  ///< Run by either executor, packing included.
};
DispatchCounts dispatch_counts();

}  // namespace tandem
