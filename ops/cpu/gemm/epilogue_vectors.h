// The epilogue on sums that are in vector registers. It is included in place of vectors.h.
#include "tandem/ops/cpu/gemm/epilogue.h"
#include "tandem/ops/cpu/stored_floats.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu_backend::HWY_NAMESPACE {

/// Across a panel of a packed B. Six rows of sums, a row of B and a broadcast then fill 15 of
/// AVX2's 16 registers, or 29 of 32.
inline constexpr int panel_vectors = HWY_ARCH_X86 && lanes < 16 ? 2 : 4;

/// `minimum` or `maximum` of each sum and a number.
template <bool IsUpper, int... Index, class D>
HWY_INLINE void bound_tile(D d, std::array<hn::Vec<D>, sizeof...(Index)>& sums, float number) {
  const auto bound = hn::Set(d, number);
  if (HWY_UNLIKELY(std::isnan(number))) {
    sums = {hn::IfThenElse(hn::IsNaN(sums[Index]), sums[Index], bound)...};
  } else if constexpr (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3) {
    // x86 gives its second operand for a NaN or a tie.
    sums = {(IsUpper ? hn::Min(bound, sums[Index]) : hn::Max(bound, sums[Index]))...};
  } else {
    sums = {hn::IfThenElse(IsUpper ? hn::Gt(sums[Index], bound) : hn::Lt(sums[Index], bound), bound,
                           sums[Index])...};
  }
}

/// Finishes and stores a tile of sums. `Index` counts them row by row, `Vectors` to a row; row r
/// starts at `row_offsets[r] + column`. The rows are stored in order, after every load.
template <int Vectors, int... Index, class D>
HWY_INLINE void finish_tile(D d, std::array<hn::Vec<D>, sizeof...(Index)> sums,
                            const Finish<float>& steps, float* output, const int64_t* row_offsets,
                            int64_t column) {
  constexpr int64_t step = hn::MaxLanes(D{});
  const std::array at{(row_offsets[Index / Vectors] + (Index % Vectors * step))...};
  constexpr std::array channel{(Index % Vectors * step)...};
  // Jumping to a step costs little beside a deep product, and those that are shallow take few.
  if (HWY_UNLIKELY(steps.partial != nullptr))
    sums = {hn::Add(sums[Index], hn::LoadU(d, steps.partial + column + at[Index]))...};
  if (steps.bias != nullptr)
    sums = {hn::Add(sums[Index], hn::LoadU(d, steps.bias + column + channel[Index]))...};
  if (HWY_UNLIKELY(steps.scale != nullptr)) {
    if (steps.centre != nullptr)
      sums = {hn::Sub(sums[Index], hn::LoadU(d, steps.centre + column + channel[Index]))...};
    sums = {hn::Mul(sums[Index], hn::LoadU(d, steps.scale + column + channel[Index]))...};
    if (steps.shift != nullptr)
      sums = {hn::Add(sums[Index], hn::LoadU(d, steps.shift + column + channel[Index]))...};
  }
  if (HWY_UNLIKELY(steps.addend != nullptr))
    sums = {hn::Add(sums[Index], hn::LoadU(d, steps.addend + column + at[Index]))...};
  if (HWY_LIKELY(steps.relu)) sums = {rectified(sums[Index])...};
  if (HWY_UNLIKELY(steps.slope != nullptr)) {
    sums = {hn::IfThenElse(hn::Le(sums[Index], hn::Zero(d)),
                           hn::Mul(sums[Index], hn::Set(d, *steps.slope)), sums[Index])...};
  }
  if (steps.least != nullptr) bound_tile<false, Index...>(d, sums, *steps.least);
  if (steps.most != nullptr) bound_tile<true, Index...>(d, sums, *steps.most);
  if (HWY_UNLIKELY(steps.skip != nullptr))
    sums = {hn::Add(sums[Index], hn::LoadU(d, steps.skip + column + at[Index]))...};
  output += column;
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
