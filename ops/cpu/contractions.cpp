// The choice of a matmul's or a convolution's kernel.
#include "tandem/ops/cpu/conv/direct.h"
#include "tandem/ops/cpu/conv/winograd.h"
#include "tandem/ops/cpu/onednn/instructions.h"
#include "tandem/ops/cpu/reduce/channel_totals.h"
#include "tandem/ops/matmul.h"

namespace tandem {
namespace cpu_backend {
namespace {

// A grouped convolution is many products, as a rule too small for the GEMM core. Where they are
// deep and wide, it is up to twice as fast as oneDNN.
bool prefers_onednn(const KernelRequest& request) {
  if (request.settings.library != KernelLibrary::automatic)
    return request.settings.library == KernelLibrary::onednn;
  if (&request.op == &ops::matmul) return false;
  const int64_t groups = request.attrs.as<ConvAttrs>().groups;
  const Spec& weight = request.inputs[1];
  const bool is_large = &request.op == &ops::conv2d && weight.shape()[0] >= 32 * groups &&
                        weight.numel() >= 1024 * weight.shape()[0];
  return groups > 1 && !is_large;
}

// One row takes as long as reading the weight does, so a packed copy would only cost memory.
bool waits_for_weight(const KernelRequest& request) {
  const Spec& x = request.inputs[0];
  return reads_weight_in_place(request) && x.numel() == x.shape().back();
}

template <PrepareKernel Builtin>
KernelPtr contraction(const KernelRequest& given) {
  if (given.inputs[0].dtype() == f32 && reads_weight_in_place(given))
    return prepare_in_place(given);
  if constexpr (TANDEM_ONEDNN != 0) {
    if (multiplies_natively(given.inputs[0].dtype(), given.settings.library) &&
        !waits_for_weight(given)) {
      if (KernelPtr kernel = prepare_with_onednn(given)) return kernel;
    }
  }
  return prepare_widened(given, [](const KernelRequest& request) {
    if (request.inputs[1].dtype() != request.inputs[0].dtype()) return prepare_in_place(request);
    if (request.settings.library != KernelLibrary::onednn && &request.op == &ops::conv2d &&
        !winograd::best_form(request)) {
      if (KernelPtr kernel = direct::prepare_conv(request)) return kernel;
    }
    if constexpr (TANDEM_ONEDNN != 0) {
      if (prefers_onednn(request)) {
        if (KernelPtr kernel = prepare_with_onednn(request)) return kernel;
      }
    }
    return Builtin(request);
  });
}

KernelPtr own_conv(const KernelRequest& request) {
  const std::optional<winograd::Form> form = winograd::best_form(request);
  return form ? winograd::prepare_conv(request, *form) : prepare_conv(request);
}

KernelPtr own_weight_gradient(const KernelRequest& request) {
  return (winograd::best_form(request) ? winograd::prepare_weight_gradient
                                       : prepare_conv_weight_gradient)(request);
}

}  // namespace

void add_contractions(KernelTable& table) {
  add(table, contraction<prepare_matmul>, {&ops::matmul});
  const PrepareKernel conv = [](const KernelRequest& request) {
    return prepare_with_reduction(request, contraction<own_conv>);
  };
  add(table, conv, {&ops::conv2d, &ops::conv2d_input_gradient});
  add(table, contraction<own_weight_gradient>, {&ops::conv2d_weight_gradient});
}

}  // namespace cpu_backend

bool is_emulated(DType dtype) {
  if (!default_device().is_cpu() || compute_dtype(dtype) == dtype) return false;
  if constexpr (TANDEM_ONEDNN != 0)
    return !cpu_backend::multiplies_natively(dtype, settings().library);
  return true;
}

bool Cpu::takes_prologue(const Signature& call) const {
  if (&call.op != &ops::conv2d && &call.op != &ops::conv2d_weight_gradient) return false;
  const auto attrs = call.attrs.as<ConvAttrs>();
  if (settings().library == KernelLibrary::onednn || attrs.groups != 1 ||
      !cpu_backend::Prologue::of(call).is_recognised())
    return false;
  // Winograd's patches overlap, so it repeats some work, which pays only beyond the caches.
  constexpr int64_t least_elements = 1 << 18;
  return attrs.window.is_pointwise() ||
         (call.inputs[0].numel() >= least_elements && call.inputs[1].dtype() == f32 &&
          cpu_backend::winograd::best_form(
              {call.op, call.inputs, call.op.shape(call), call.attrs, 1, settings()}));
}

}  // namespace tandem
