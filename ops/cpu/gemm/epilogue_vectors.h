// The epilogue on sums that are in vector registers. It is included in place of vectors.h.
#include "tandem/ops/cpu/gemm/epilogue.h"
#include "tandem/ops/cpu/stored_floats.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu_backend::HWY_NAMESPACE {

/// Finishes and stores a tile of sums. `Index` counts them row by row, `Vectors` to a row; row r
/// starts at `row_offsets[r] + column`.
template <int Vectors, int... Index, class D>
HWY_INLINE void finish_tile(D d, std::array<hn::Vec<D>, sizeof...(Index)> sums,
                            const Finish<float>& steps, float* output, const int64_t* row_offsets,
                            int64_t column) {
  constexpr int64_t step = hn::MaxLanes(D{});
  const std::array at{(row_offsets[Index / Vectors] + column + (Index % Vectors * step))...};
  const std::array channel{(column + (Index % Vectors * step))...};
  if (const float* partial = steps.partial)
    sums = {hn::Add(sums[Index], hn::LoadU(d, partial + at[Index]))...};
  if (const float* bias = steps.bias)
    sums = {hn::Add(sums[Index], hn::LoadU(d, bias + channel[Index]))...};
  if (const float* centre = steps.centre)
    sums = {hn::Sub(sums[Index], hn::LoadU(d, centre + channel[Index]))...};
  if (const float* scale = steps.scale) {
    sums = {hn::Add(hn::Mul(sums[Index], hn::LoadU(d, scale + channel[Index])),
                    hn::LoadU(d, steps.shift + channel[Index]))...};
  }
  if (const float* addend = steps.addend)
    sums = {hn::Add(sums[Index], hn::LoadU(d, addend + at[Index]))...};
  if (steps.relu) sums = {rectified(sums[Index])...};
  if (const float* slope = steps.slope) {
    sums = {hn::IfThenElse(hn::Le(sums[Index], hn::Zero(d)),
                           hn::Mul(sums[Index], hn::Set(d, *slope)), sums[Index])...};
  }
  if (const float* most = steps.most) sums = {minimum(sums[Index], hn::Set(d, *most))...};
  if (const float* skip = steps.skip)
    sums = {hn::Add(sums[Index], hn::LoadU(d, skip + at[Index]))...};
  (hn::StoreU(sums[Index], d, output + at[Index]), ...);
}

/// The same for `count` sums of one row, which are in memory.
template <class D = Tag>
HWY_NOINLINE void finish_row(const float* sums, int64_t count, const Finish<float>& steps,
                             float* output, int64_t row_offset, int64_t column) {
  constexpr int64_t step = hn::MaxLanes(D{});
  int64_t i = 0;
  for (; i + step <= count; i += step)
    finish_tile<1, 0>(D{}, {hn::LoadU(D{}, sums + i)}, steps, output, &row_offset, column + i);
  if constexpr (step > 1) {
    using Narrower = hn::CappedTag<float, (step > 4 ? 4 : 1)>;
    if (i < count) finish_row<Narrower>(sums + i, count - i, steps, output, row_offset, column + i);
  }
}

}  // namespace tandem::cpu_backend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
