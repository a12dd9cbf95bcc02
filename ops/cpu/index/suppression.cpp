// Candidates come off a heap, best first, and each is tried against the few that were kept.
#include "tandem/ops/suppression.h"

#include "tandem/ops/cpu/kernels.h"

namespace tandem::cpu_backend {
namespace {

// A box whose corners are the wrong way round is empty.
float shared_area(const float* a, const float* b) {
  const auto side = [&](int axis) {
    return std::max(std::min(a[axis + 2], b[axis + 2]) - std::max(a[axis], b[axis]), 0.F);
  };
  return side(0) * side(1);
}

bool overlap(const float* a, const float* b, float threshold) {
  const float shared = shared_area(a, b);
  return shared > threshold * (shared_area(a, a) + shared_area(b, b) - shared);
}

KernelPtr prepare_suppression(const KernelRequest& request) {
  const Shape& shape = request.inputs[1].shape();
  const int64_t count = shape[1] * shape[2];
  const auto body = [=, options = request.attrs.as<SuppressionOptions>()](const Buffers& buffers) {
    auto* const heap = reinterpret_cast<int32_t*>(buffers.workspace);
    const int64_t classes = shape[2];
    for (int64_t image = 0; image < shape[0]; ++image) {
      const float* boxes = buffers.in<float>(0) + (image * shape[1] * 4);
      const float* scores = buffers.in<float>(1) + (image * count);
      int64_t* const kept = buffers.out<int64_t>() + (image * options.max_detections);
      int32_t* end = heap;
      for (int32_t i = 0; i < count; ++i) {
        if (scores[i] > static_cast<float>(options.score_threshold)) *end++ = i;
      }
      const auto is_worse = [&](int32_t a, int32_t b) {
        return scores[a] != scores[b] ? scores[a] < scores[b] : a > b;
      };
      std::make_heap(heap, end, is_worse);
      int64_t found = 0;
      while (end != heap && found < options.max_detections) {
        std::pop_heap(heap, end--, is_worse);
        const auto suppresses = [&, next = int64_t{*end}](int64_t other) {
          return other % classes == next % classes &&
                 overlap(boxes + (other / classes * 4), boxes + (next / classes * 4),
                         static_cast<float>(options.iou_threshold));
        };
        if (std::none_of(kept, kept + found, suppresses)) kept[found++] = *end;
      }
      std::fill(kept + found, kept + options.max_detections, -1);
    }
  };
  return make_kernel(body, count * int64_t{sizeof(int32_t)});
}

}  // namespace

void add_suppressions(KernelTable& table) {
  add(table, prepare_suppression, {&ops::non_max_suppression});
}

}  // namespace tandem::cpu_backend
