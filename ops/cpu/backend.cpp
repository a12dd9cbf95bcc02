// The list of the CPU's kernels, and the choice between our GEMM core and oneDNN.
#include <hwy/targets.h>
#include <strings.h>

#include "tandem/ops/conv.h"
#include "tandem/ops/cpu/gemm.h"
#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/cpu/winograd.h"
#include "tandem/ops/index.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/internal/fused.h"
#include "tandem/ops/internal/kernels.h"
#include "tandem/ops/internal/statistics.h"
#include "tandem/ops/matmul.h"
#include "tandem/ops/norm.h"
#include "tandem/ops/pool.h"
#include "tandem/ops/random.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/sequence.h"
#include "tandem/ops/softmax.h"
#include "tandem/ops/suppression.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/prepare.h"

namespace tandem {
namespace cpu_backend {
namespace {

// A grouped convolution is many products too narrow for the GEMM core's register tile.
bool prefers_onednn(const KernelRequest& request) {
  if (request.settings.library != KernelLibrary::automatic)
    return request.settings.library == KernelLibrary::onednn;
  return &request.op != &ops::matmul && request.attrs.as<ConvAttrs>().groups > 1 &&
         !is_depthwise(request);
}

// What `prepare` gives for the sums and their bias, and then a pass for a scale and what follows
// it.
[[maybe_unused]] KernelPtr scaled_afterwards(const KernelRequest& request, PrepareKernel prepare) {
  Attrs attrs = request.attrs;
  if (!request.op.contraction || (attrs[0] & Epilogue::scale) == 0) return prepare(request);
  const int64_t flags = std::exchange(attrs[0], Epilogue::bias);
  const std::shared_ptr<const Kernel> sums =
      prepare({request.op, request.inputs.first(3), request.outputs, attrs, request.threads,
               request.settings});
  if (!sums) return nullptr;
  const int64_t count = request.outputs[0].numel();
  const int64_t channels = request.inputs[2].numel();
  const auto body = [=, parts = useful_parts(request.threads, count)](const Buffers& buffers) {
    sums->run(buffers);
    auto steps = Finish<float>::of(flags, buffers);
    steps.bias = nullptr;
    parallel_for(parts, count / channels, [&](int64_t begin, int64_t end, int) {
      for (int64_t row = begin; row < end; ++row)
        finish_in_place(steps, buffers.out<float>(), {0, channels}, row * channels);
    });
  };
  KernelPtr kernel = make_kernel(body, sums->workspace_bytes);
  kernel->packing = sums->packing;
  return kernel;
}

template <PrepareKernel Builtin>
KernelPtr onednn_or(const KernelRequest& request) {
  if constexpr (TANDEM_ONEDNN != 0) {
    if (prefers_onednn(request)) {
      if (KernelPtr kernel = scaled_afterwards(request, prepare_with_onednn)) return kernel;
    }
  }
  return Builtin(request);
}

KernelPtr own_conv(const KernelRequest& request) {
  if (is_depthwise(request)) return prepare_depthwise(request);
  const std::optional<winograd::Form> form = winograd::best_form(request);
  return form ? winograd::prepare_conv(request, *form) : prepare_conv(request);
}

KernelPtr own_weight_gradient(const KernelRequest& request) {
  return (winograd::best_form(request) ? winograd::prepare_weight_gradient
                                       : prepare_conv_weight_gradient)(request);
}

template <PrepareKernel Wide>
KernelPtr also_16_bits(const KernelRequest& request) {
  return prepare_widened(request, Wide);
}

constexpr auto* install = install_on<DeviceKind::cpu>;

}  // namespace

void limit_vectors() {
  [[maybe_unused]] static const bool is_done = [] {
    const char* given = std::getenv("TANDEM_MAX_VECTORS");
    if (given == nullptr || *given == '\0') return true;
    const bool is_baseline = strcasecmp(given, "baseline") == 0;
    if (!is_baseline && strcasecmp(given, "avx2") != 0)
      fail("TANDEM_MAX_VECTORS is '{}'; set it to avx2 or baseline, or unset it", given);
    // A lower bit is a wider set.
    hwy::DisableTargets(
        (is_baseline ? HWY_STATIC_TARGET : std::min<int64_t>(HWY_AVX2, HWY_STATIC_TARGET)) - 1);
    return true;
  }();
}

}  // namespace cpu_backend

bool is_emulated(DType dtype) { return default_device().is_cpu() && compute_dtype(dtype) != dtype; }

const char* vector_instructions() {
  cpu_backend::limit_vectors();
  return cpu_backend::instruction_set();
}

PrepareKernel detail::load_cpu_backend() {
  using namespace cpu_backend;
  limit_vectors();
  install_routines();
  install(prepare_fused, {&ops::fused});
  install(prepare_sum, {&ops::sum, &ops::mean});
  install(prepare_squares, {&ops::variance, &ops::inverse_deviation, &ops::sum_squares});
  install(prepare_extreme, {&ops::max, &ops::min});
  install(prepare_index_of_extreme, {&ops::argmax, &ops::argmin});
  install(also_16_bits<prepare_channel_sums>, {&ops::channel_moments, &ops::channel_sums});
  install(prepare_softmax, {&ops::softmax, &ops::log_softmax});
  install(prepare_concat, {&ops::concat});
  install(prepare_slice_offset, {&ops::slice_offset});
  install(prepare_slice_at, {&ops::slice_at});
  install(prepare_assign_slice, {&ops::assign_slice});
  install(prepare_sum_slices, {&ops::sum_slices});
  install(prepare_gather, {&ops::gather});
  install(prepare_scatter_add, {&ops::scatter_add});
  install(prepare_check_indices, {&ops::check_indices});
  install(prepare_cumsum, {&ops::cumsum});
  install(prepare_suppression, {&ops::non_max_suppression});
  install(prepare_top_indices, {&ops::top_indices});
  install(also_16_bits<onednn_or<prepare_matmul>>, {&ops::matmul});
  install(also_16_bits<onednn_or<own_conv>>, {&ops::conv2d, &ops::conv2d_input_gradient});
  install(also_16_bits<onednn_or<own_weight_gradient>>, {&ops::conv2d_weight_gradient});
  install(also_16_bits<prepare_pool>,
          {&ops::max_pool2d, &ops::max_pool2d_gradient, &ops::max_pool2d_select, &ops::avg_pool2d,
           &ops::avg_pool2d_gradient});
  install(prepare_random, {&ops::random_uniform, &ops::random_normal});
  return prepare_elementwise;
}

}  // namespace tandem
