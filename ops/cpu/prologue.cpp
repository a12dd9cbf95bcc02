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
HWY_INLINE void activate(D d, const float* x, Normalisation by, int64_t c, float* y) {
  const auto normalised = Normalise{}(d, hn::LoadU(d, x + c), hn::LoadU(d, by.centre + c),
                                      hn::LoadU(d, by.scale + c), hn::LoadU(d, by.shift + c));
  hn::StoreU(Relu{}(d, normalised), d, y + c);
}

void activate_rows(MatrixView<float> source, Normalisation by, int64_t rows, int64_t columns,
                   float* target, int64_t pitch) {
  const float* x = source.data;
  for (int64_t row = 0; row < rows; ++row, x += source.row_stride, target += pitch) {
    int64_t c = 0;
#pragma GCC unroll 4
    for (; c + lanes <= columns; c += lanes) activate(Tag{}, x, by, c, target);
    for (; c < columns; ++c) activate(hn::CappedTag<float, 1>(), x, by, c, target);
  }
}

}  // namespace
}  // namespace tandem::cpu_backend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu_backend {

HWY_EXPORT(activate_rows);

void copy_activated(MatrixView<float> source, Normalisation by, int64_t rows, int64_t columns,
                    float* target, int64_t pitch) {
  HWY_DYNAMIC_DISPATCH(activate_rows)(source, by, rows, columns, target, pitch);
}

}  // namespace tandem::cpu_backend
#endif
