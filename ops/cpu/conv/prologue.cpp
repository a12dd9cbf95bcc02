// Packs pixels through batch norm and ReLU.
#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/cpu/conv/patches.h"
#include "tandem/ops/norm.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/conv/prologue.cpp"
#include "tandem/ops/cpu/vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

struct Activation {
  const float *centre, *scale, *shift;
  int64_t source_pitch, pitch;
};

// A few rows share each load of the channels' values.
template <int Rows, class D>
HWY_INLINE void activate(D d, const Activation& by, const float* x, int64_t c, float* y) {
  const auto centre = by.centre != nullptr ? hn::LoadU(d, by.centre + c) : hn::Zero(d);
  const auto scale = hn::LoadU(d, by.scale + c);
  const auto shift = hn::LoadU(d, by.shift + c);
#pragma GCC unroll 3
  for (int row = 0; row < Rows; ++row) {
    const auto centred = hn::Sub(hn::LoadU(d, x + (row * by.source_pitch) + c), centre);
    hn::StoreU(rectified(hn::Add(hn::Mul(centred, scale), shift)), d, y + (row * by.pitch) + c);
  }
}

template <int Rows>
HWY_INLINE void activate(const Activation& by, const float* x, int64_t channels, float* y) {
  int64_t c = 0;
  for (; c + lanes <= channels; c += lanes) activate<Rows>(Tag{}, by, x, c, y);
  for (; c < channels; ++c) activate<Rows>(hn::CappedTag<float, 1>(), by, x, c, y);
}

void activate_rows(const Prologue& prologue, const Buffers& buffers, int64_t pixel_pitch,
                   Range pixels, Range channels, float* target, int64_t pitch) {
  const auto at = [&](int input) { return buffers.in<float>(input) + channels.begin; };
  const Activation by{prologue.centre != 0 ? at(prologue.centre) : nullptr, at(prologue.scale),
                      at(prologue.shift), pixel_pitch, pitch};
  const float* x = at(0) + (pixels.begin * pixel_pitch);
  int64_t row = 0;
  for (; row + 3 <= pixels.size; row += 3)
    activate<3>(by, x + (row * pixel_pitch), channels.size, target + (row * pitch));
  for (; row < pixels.size; ++row)
    activate<1>(by, x + (row * pixel_pitch), channels.size, target + (row * pitch));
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
