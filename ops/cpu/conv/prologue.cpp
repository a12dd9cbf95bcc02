// Packs pixels through batch norm and ReLU.
#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/cpu/conv/patches.h"
#include "tandem/ops/norm.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/conv/prologue.cpp"
#include "tandem/ops/cpu/gemm/epilogue_vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

template <class D>
HWY_INLINE void activate(D d, const float* x, const Finish<float>& by, int64_t c, float* y) {
  constexpr int64_t row_offset = 0;
  finish_tile<1, 0>(d, {hn::LoadU(d, x + c)}, by, y, &row_offset, c);
}

void activate_rows(const Prologue& prologue, const Buffers& buffers, int64_t pixel_pitch,
                   Range pixels, Range channels, float* target, int64_t pitch) {
  const auto at = [&](int input) { return buffers.in<float>(input) + channels.begin; };
  const Finish<float> by{.centre = prologue.centre != 0 ? at(prologue.centre) : nullptr,
                         .scale = at(prologue.scale),
                         .shift = at(prologue.shift),
                         .relu = true};
  const float* x = at(0) + (pixels.begin * pixel_pitch);
  for (int64_t row = 0; row < pixels.size; ++row, x += pixel_pitch, target += pitch) {
    int64_t c = 0;
#pragma GCC unroll 4
    for (; c + lanes <= channels.size; c += lanes) activate(Tag{}, x, by, c, target);
    for (; c < channels.size; ++c) activate(hn::CappedTag<float, 1>(), x, by, c, target);
  }
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
Prologue Prologue::of(const Signature& call) {
  using enum detail::StepMatcher::Operand;
  const detail::Fusion fusion = detail::Fusion::of(call.attrs, call.inputs.size());
  if (!fusion.prologue || call.inputs[0].dtype() != f32) return {};
  detail::StepMatcher next(*fusion.prologue, {call.inputs.begin(), call.inputs.end()}, 1);
  Prologue own;
  const bool matches =
      (next.take(ops::normalise, per_channel, {&own.centre, &own.scale, &own.shift}) ||
       next.take(ops::multiply_add, per_channel, {&own.scale, &own.shift})) &&
      next.take(ops::relu) && !next.rest();
  return matches ? own : Prologue();
}

void Prologue::copy(const Buffers& buffers, int64_t pixel_pitch, Range pixels, Range channels,
                    float* target, int64_t pitch) const {
  TANDEM_WIDEST(activate_rows)(*this, buffers, pixel_pitch, pixels, channels, target, pitch);
}
#endif

}  // namespace tandem::cpu_backend
