#include "tandem/autodiff/custom_gradient.h"

#include "tandem/autodiff/internal/recording.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/context.h"

namespace tandem {

Tensor custom_gradient(const std::vector<Tensor>& inputs, const std::function<Tensor()>& forward,
                       std::function<std::vector<Tensor>(const Tensor& upstream)> backward) {
  static constinit const Op op{.name = "custom_gradient", .reads = reads_nothing};
  Tensor output = [&] {
    const NoGrad no_grad;
    return stop_gradient(forward());
  }();
  if (is_tracing()) {
    // No op need have read them, so the trace may not know them.
    for (const Tensor& input : inputs) detail::context.tracer->on_watch(input);
  }
  const PoolVector<TensorRef> references(inputs.begin(), inputs.end());
  const auto run = [backward = std::move(backward)](std::span<const Tensor> upstreams,
                                                    const detail::Flags& /*wanted*/) {
    const std::vector<Tensor> gradients = backward(upstreams[0]);
    return TensorList(gradients.begin(), gradients.end());
  };
  detail::record_custom(op, references, {&output, 1}, detail::make_backward(run));
  return output;
}

}  // namespace tandem
