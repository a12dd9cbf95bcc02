#include "tandem/ops/suppression.h"

#include <bit>

#include "tandem/ops/cuda/kernels.h"

namespace tandem::cuda_backend {
namespace {

KernelPtr prepare_suppression(const KernelRequest& request) {
  const Function suppress(Gpu::of(request), "suppression.cuh", "SuppressionParams", "suppress(p);");
  const Spec& scores = request.inputs[1];
  const auto body = [suppress, shape = scores.shape(),
                     options = request.attrs.as<SuppressionOptions>()](const Buffers& buffers) {
    const SuppressionParams params{
        buffers.in<float>(0),
        buffers.in<float>(1),
        buffers.out<Int>(),
        reinterpret_cast<int*>(buffers.workspace),
        shape[1],
        shape[2],
        options.max_detections,
        std::bit_cast<unsigned>(static_cast<float>(options.score_threshold)),
        std::bit_cast<unsigned>(static_cast<float>(options.iou_threshold))};
    suppress.launch(&params, dim3(shape[0]),
                    std::clamp<int64_t>(shape[1] * shape[2] / 8, 1, block_threads));
  };
  return make_kernel(body, scores.numel() * int64_t{sizeof(int)});
}

}  // namespace

void add_suppressions(KernelTable& table) {
  add(table, prepare_suppression, {&ops::non_max_suppression});
}

}  // namespace tandem::cuda_backend
