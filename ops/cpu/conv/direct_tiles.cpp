#include "tandem/ops/cpu/conv/direct.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/conv/direct_tiles.cpp"
#include "tandem/ops/cpu/gemm/epilogue_vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

using direct::Line;
using direct::Plan;
using direct::tile_pixels;
using direct::TileRoutine;

// How the lanes of a vector get the next input channel of their groups.
enum class Lanes : uint8_t {
  own,       // Each has one, its own.
  shuffled,  // A group is two or four lanes, and has as many inputs.
  broadcast  // All are in one group.
};

constexpr uint32_t all_inside = ~0U;

// A bit for each of `count` columns, set if it is in the image.
HWY_INLINE uint32_t columns_inside(int64_t first, int64_t step, int count, int64_t width) {
  if (first >= 0 && first + ((count - 1) * step) < width) return all_inside;
  const Range inside =
      step == 1 ? steps_within(first, 1, count, width) : steps_within(first, step, count, width);
  return ((1U << inside.size) - 1) << inside.begin;
}

// Adds `Taps` neighbouring taps. Each column is loaded once, for all the pixels that read it. With
// a pointer for every three columns, each address takes one instruction.
template <int Taps, int Stride, Lanes How, bool HasEdge, class D>
HWY_INLINE void slide(D d, std::array<hn::Vec<D>, tile_pixels>& sums, const float* column,
                      int64_t step, uint32_t inside, const float* filter,
                      hn::Vec<hn::RebindToUnsigned<D>> source_bytes) {
  std::array<hn::Vec<D>, Taps> weights;
#pragma GCC unroll 8
  for (int tap = 0; tap < Taps; ++tap) weights[tap] = hn::LoadU(d, filter + (tap * hn::Lanes(d)));
  asm volatile("" : "+r"(inside));  // Or each bit would be tested ahead, and kept on the stack.
#pragma GCC unroll 32
  for (int i = 0; i < ((tile_pixels - 1) * Stride) + Taps; ++i) {
    if (i > 0 && i % 3 == 0) take_step(column, 3 * step);
    if (HWY_UNLIKELY(HasEdge && (inside & (1U << i)) == 0)) continue;
    const float* pixel = column + (i % 3 * step);
    auto x = How == Lanes::broadcast ? hn::Set(d, *pixel) : hn::LoadU(d, pixel);
    if constexpr (How == Lanes::shuffled)
      x = hn::BitCast(
          d, hn::TableLookupBytes(hn::BitCast(hn::RebindToUnsigned<D>(), x), source_bytes));
#pragma GCC unroll 8
    for (int tap = i % Stride; tap < Taps; tap += Stride) {
      if (const int sum = (i - tap) / Stride; tap <= i && sum < tile_pixels)
        sums[sum] = hn::MulAdd(weights[tap], x, sums[sum]);
    }
  }
}

// With one tap at a time, it takes any window. A short tile is filled at its start with sums of no
// meaning, which are stored in the first pixel before that pixel's own.
template <int Taps, int Stride, Lanes How, class D, int... Pixel>
void run_tile(const Plan& plan, const Line& line, Range pixels) {
  constexpr D d;
  constexpr hn::RebindToUnsigned<D> words;
  constexpr int64_t width = hn::MaxLanes(d);
  constexpr int columns = ((tile_pixels - 1) * Stride) + Taps;
  constexpr uint32_t next_lane = 0x04040404;
  const PatchAxis& x = plan.patches.x;
  const int64_t pitch = plan.patches.pixel_channels;
  const int64_t depth = How == Lanes::own ? 1 : plan.patches.channels;
  const int64_t taps = Taps == 1 ? x.taps : Taps;
  const int64_t stride = Taps == 1 ? x.stride : 1;
  const int64_t row_step = plan.patches.y.dilation * x.source_size * pitch;
  const int64_t first = pixels.begin + pixels.size - tile_pixels;
  const int64_t left = x.source(first, 0);
  const uint32_t first_inside = columns_inside(left, stride, columns, x.source_size);
  const std::array offsets{
      (line.offset + (std::max(first + Pixel, pixels.begin) * plan.channels))...};
  const auto group_bytes =
      hn::Add(hn::Mul(hn::And(hn::Iota(words, 0), hn::Set(words, static_cast<uint32_t>(4 - depth))),
                      hn::Set(words, next_lane)),
              hn::Set(words, 0x03020100));
  const int64_t filter_floats = plan.filter_floats();
  const int64_t end = line.vectors.begin + line.vectors.size;
  int64_t group = How == Lanes::broadcast ? line.vectors.begin * width / plan.group_channels : 0;
  for (int64_t vector = line.vectors.begin; vector < end; ++vector) {
    const int64_t channel = std::min(vector * width, plan.channels - width);
    if (channel == (group + 1) * plan.group_channels) ++group;
    const float* filter = line.filters + (vector * filter_floats);
    const float* corner =
        line.image + (left * pitch) + (How == Lanes::broadcast ? group * depth : channel);
    std::array<hn::Vec<D>, tile_pixels> sums{(static_cast<void>(Pixel), hn::Zero(d))...};
    for (int64_t rows = line.rows, at = line.first; rows > 0; --rows, at += row_step) {
      at -= at >= line.ring_floats ? line.ring_floats : 0;
      const float* row = corner + at;
      auto bytes = group_bytes;
      for (int64_t k = 0; k < depth; ++k, bytes = hn::Add(bytes, hn::Set(words, next_lane))) {
        for (int64_t tap = 0; tap < taps; tap += Taps, filter += Taps * width) {
          const int64_t reach = tap * x.dilation;
          const float* column = row + (reach * pitch) + (How == Lanes::broadcast ? k : 0);
          const uint32_t inside =
              tap == 0 ? first_inside
                       : columns_inside(left + reach, stride, columns, x.source_size);
          if (Taps == 3 && inside == all_inside) {
            slide<Taps, Stride, How, false>(d, sums, column, stride * pitch, inside, filter, bytes);
          } else {
            slide<Taps, Stride, How, true>(d, sums, column, stride * pitch, inside, filter, bytes);
          }
        }
      }
    }
    finish_tile<1, Pixel...>(d, sums, line.finish, line.output, offsets.data(), channel);
  }
}

template <int Taps, int Stride, Lanes How, int MostLanes = lanes>
constexpr TileRoutine routine{
    run_tile<Taps, Stride, How, hn::CappedTag<float, MostLanes>, 0, 1, 2, 3, 4, 5, 6, 7>,
    std::min<int64_t>(MostLanes, lanes)};

// The routine for a window of these taps, if it has one of these strides. A CPU with no fused
// multiply-add gets none, to keep the library small.
template <Lanes How, int MostLanes, int Taps, int... Stride>
TileRoutine sliding(const PatchAxis& x, TileRoutine otherwise = {}) {
  if constexpr (HWY_NATIVE_FMA != 0) {
    if (x.dilation == 1 && x.taps == Taps)
      ((otherwise = x.stride == Stride ? routine<Taps, Stride, How, MostLanes> : otherwise), ...);
  }
  return otherwise;
}

TileRoutine depthwise_routine(const PatchAxis& x, int64_t channels) {
  using enum Lanes;
  if (channels < 4) return routine<1, 1, own, 1>;
  if (channels < lanes) return routine<1, 1, own, 4>;
  return sliding<own, lanes, 3, 1, 2>(
      x, sliding<own, lanes, 5, 1, 2>(x, sliding<own, lanes, 7, 1>(x, routine<1, 1, own>)));
}

TileRoutine tile_routine(const Plan& plan) {
  using enum Lanes;
  constexpr int64_t most_inputs = 16;
  const PatchAxis& x = plan.patches.x;
  const int64_t inputs = plan.patches.channels;
  const int64_t outputs = plan.group_channels;
  if (inputs == 1 && outputs == 1) return depthwise_routine(x, plan.channels);
  if (plan.channels < lanes || inputs > most_inputs) return {};
  // A row of columns is read again for each input, and these would evict each other from L1.
  if (x.stride > 1 && inputs > 4 && plan.patches.pixel_channels % 512 == 0) return {};
  if (outputs == plan.channels || outputs % lanes == 0)
    return sliding<broadcast, lanes, 3, 1, 2>(x, sliding<broadcast, lanes, 7, 2>(x));
  if (outputs % 8 == 0) return sliding<broadcast, std::min<int>(lanes, 8), 3, 1, 2>(x);
  return inputs == outputs && 4 % outputs == 0 ? sliding<shuffled, lanes, 3, 1, 2>(x)
                                               : TileRoutine();
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
direct::TileRoutine direct::routine_for(const Plan& plan) {
  return TANDEM_WIDEST(tile_routine)(plan);
}
#endif

}  // namespace tandem::cpu_backend
