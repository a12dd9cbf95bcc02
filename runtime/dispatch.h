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

inline Tensor apply(const Op& op, std::initializer_list<TensorRef> inputs,
                    const Attrs& attrs = no_attrs) {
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

/// Adds `name` to the path of the nodes traced while it lives, as in `layer1/0/conv1`.
class NameScope {
 public:
  explicit NameScope(std::string_view name);
  ~NameScope();
  NameScope(const NameScope&) = delete;
  NameScope& operator=(const NameScope&) = delete;

 private:
  size_t length_before_ = 0;
};

/// Whether this thread is inside a trace.
bool is_tracing();

/// Running totals for this thread.
struct DispatchCounts {
  int64_t ops = 0;      ///< Run eagerly or traced, views included.
  int64_t kernels = 0;  ///< Run by either executor, packing included.
};
DispatchCounts dispatch_counts();

}  // namespace tandem
