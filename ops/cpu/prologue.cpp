// Stages pixels through batch norm and ReLU. Highway compiles this file once per instruction set.
#include "tandem/ops/cpu/patches.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/ops/cpu/prologue.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "tandem/ops/cpu/vector_math.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu_backend::HWY_NAMESPACE {
namespace {

template <class D>
HWY_INLINE void activate(D d, const float* x, const float* scale, const float* shift, float* y) {
  hn::StoreU(Relu{}(d, MultiplyAdd{}(d, hn::LoadU(d, x), hn::LoadU(d, scale), hn::LoadU(d, shift))),
             d, y);
}

void activate_rows(MatrixView<float> source, const float* scale, const float* shift, int64_t rows,
                   int64_t columns, float* target, int64_t pitch) {
  const float* x = source.data;
  for (int64_t row = 0; row < rows; ++row, x += source.row_stride, target += pitch) {
    int64_t c = 0;
#pragma GCC unroll 4
    for (; c + lanes <= columns; c += lanes)
      activate(Tag{}, x + c, scale + c, shift + c, target + c);
    for (; c < columns; ++c)
      activate(hn::CappedTag<float, 1>(), x + c, scale + c, shift + c, target + c);
  }
}

}  // namespace
}  // namespace tandem::cpu_backend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu_backend {

HWY_EXPORT(activate_rows);

void copy_activated(MatrixView<float> source, const float* scale, const float* shift, int64_t rows,
                    int64_t columns, float* target, int64_t pitch) {
  HWY_DYNAMIC_DISPATCH(activate_rows)(source, scale, shift, rows, columns, target, pitch);
}

}  // namespace tandem::cpu_backend
#endif
