// Winograd's transforms, a vector of channels at a time. Highway compiles this file once per
// instruction set. The points are 0, a, -a, b, -b and infinity; these values of a and b lose
// several times less accuracy than the usual 1 and 2.
#include "tandem/ops/cpu/winograd.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/ops/cpu/winograd_transforms.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu_backend::winograd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;
template <int Size>
using Line = std::array<Vector, Size>;

constexpr int64_t lanes = hn::MaxLanes(Tag{});
constexpr float a = 0.625F;
constexpr float b = 1.5F;
constexpr float aa = a * a;
constexpr float bb = b * b;

// The inverses of the Lagrange denominators, which the filter's side carries.
constexpr float at_0 = 1 / (aa * bb);
constexpr float at_a = 1 / (2 * aa * (aa - bb));
constexpr float at_b = 1 / (2 * bb * (bb - aa));

HWY_INLINE Vector times(float factor, Vector x) { return hn::Mul(hn::Set(Tag{}, factor), x); }
HWY_INLINE Vector plus(Vector sum, float factor, Vector x) {
  return hn::MulAdd(hn::Set(Tag{}, factor), x, sum);
}

HWY_INLINE Line<6> spread(const Line<patch_side>& d) {
  const Vector even_a = plus(d[4], -bb, d[2]);
  const Vector odd_a = plus(d[3], -bb, d[1]);
  const Vector even_b = plus(d[4], -aa, d[2]);
  const Vector odd_b = plus(d[3], -aa, d[1]);
  return {plus(plus(d[4], -(aa + bb), d[2]), aa * bb, d[0]),
          plus(even_a, a, odd_a),
          plus(even_a, -a, odd_a),
          plus(even_b, b, odd_b),
          plus(even_b, -b, odd_b),
          plus(plus(d[5], -(aa + bb), d[3]), aa * bb, d[1])};
}

HWY_INLINE Line<6> spread(const Line<tile_side>& y) {
  const Vector even_a = plus(y[0], aa, y[2]);
  const Vector odd_a = plus(y[1], aa, y[3]);
  const Vector even_b = plus(y[0], bb, y[2]);
  const Vector odd_b = plus(y[1], bb, y[3]);
  return {y[0],
          plus(even_a, a, odd_a),
          plus(even_a, -a, odd_a),
          plus(even_b, b, odd_b),
          plus(even_b, -b, odd_b),
          y[3]};
}

HWY_INLINE Line<6> spread(const Line<filter_side>& g) {
  const Vector even_a = times(at_a, plus(g[0], aa, g[2]));
  const Vector even_b = times(at_b, plus(g[0], bb, g[2]));
  return {times(at_0, g[0]),
          plus(even_a, a * at_a, g[1]),
          plus(even_a, -a * at_a, g[1]),
          plus(even_b, b * at_b, g[1]),
          plus(even_b, -b * at_b, g[1]),
          g[2]};
}

// The transpose of `spread`.
template <int Side>
HWY_INLINE Line<Side> gather(const Line<6>& m) {
  const Vector sum_a = hn::Add(m[1], m[2]);
  const Vector gap_a = hn::Sub(m[1], m[2]);
  const Vector sum_b = hn::Add(m[3], m[4]);
  const Vector gap_b = hn::Sub(m[3], m[4]);
  if constexpr (Side == tile_side) {
    return {hn::Add(hn::Add(m[0], sum_a), sum_b), plus(times(a, gap_a), b, gap_b),
            plus(times(aa, sum_a), bb, sum_b), plus(plus(m[5], a * aa, gap_a), b * bb, gap_b)};
  } else {
    return {plus(plus(times(at_0, m[0]), at_a, sum_a), at_b, sum_b),
            plus(times(a * at_a, gap_a), b * at_b, gap_b),
            plus(plus(m[5], aa * at_a, sum_a), bb * at_b, sum_b)};
  }
}

template <int Side>
void square_to_points(const float* const* pixels, int64_t channels, float* target,
                      PointLayout layout, int64_t width) {
  for (int64_t panel = 0; panel < channels; panel += width, target += layout.panel_stride) {
    for (int64_t c = panel; c < std::min(channels, panel + width); c += lanes) {
      std::array<Line<Side>, 6> rows;
#pragma GCC unroll 6
      for (int x = 0; x < Side; ++x) {
        Line<Side> column;
#pragma GCC unroll 6
        for (int y = 0; y < Side; ++y) column[y] = hn::LoadU(Tag{}, pixels[(y * Side) + x] + c);
        const Line<6> spread_column = spread(column);
#pragma GCC unroll 6
        for (int y = 0; y < 6; ++y) rows[y][x] = spread_column[y];
      }
      float* point = target + (c - panel);
#pragma GCC unroll 6
      for (int y = 0; y < 6; ++y) {
        const Line<6> row = spread(rows[y]);
#pragma GCC unroll 6
        for (int x = 0; x < 6; ++x, point += layout.point_stride) hn::StoreU(row[x], Tag{}, point);
      }
    }
  }
}

template <int Side>
void points_to_square(const float* source, int64_t point_stride, int64_t channels, float* target,
                      const int64_t* offsets, Finish<float> finish) {
  for (int64_t c = 0; c < channels; c += lanes) {
    std::array<Line<6>, Side> columns;
    const float* point = source + c;
#pragma GCC unroll 6
    for (int y = 0; y < 6; ++y) {
      Line<6> row;
#pragma GCC unroll 6
      for (int x = 0; x < 6; ++x, point += point_stride) row[x] = hn::LoadU(Tag{}, point);
      const Line<Side> gathered_row = gather<Side>(row);
#pragma GCC unroll 4
      for (int x = 0; x < Side; ++x) columns[x][y] = gathered_row[x];
    }
#pragma GCC unroll 4
    for (int x = 0; x < Side; ++x) {
      const Line<Side> column = gather<Side>(columns[x]);
#pragma GCC unroll 4
      for (int y = 0; y < Side; ++y) {
        const int64_t offset = offsets[(y * Side) + x];
        if (offset < 0) continue;
        Vector sum = column[y];
        if (finish.bias != nullptr) sum = hn::Add(sum, hn::LoadU(Tag{}, finish.bias + c));
        if (finish.addend != nullptr)
          sum = hn::Add(sum, hn::LoadU(Tag{}, finish.addend + offset + c));
        if (finish.relu) sum = hn::IfThenZeroElse(hn::Le(sum, hn::Zero(Tag{})), sum);
        hn::StoreU(sum, Tag{}, target + offset + c);
      }
    }
  }
}

void spread_square(int side, const float* const* pixels, int64_t channels, float* target,
                   PointLayout layout) {
  static const int64_t width = panel_width();
  constexpr std::array by_side{square_to_points<filter_side>, square_to_points<tile_side>,
                               square_to_points<patch_side>};
  by_side[(side / 2) - 1](pixels, channels, target, layout, width);
}

void gather_square(int side, const float* source, int64_t point_stride, int64_t channels,
                   float* target, const int64_t* offsets, const Finish<float>& finish) {
  (side == tile_side
       ? points_to_square<tile_side>
       : points_to_square<filter_side>)(source, point_stride, channels, target, offsets, finish);
}

}  // namespace
}  // namespace tandem::cpu_backend::winograd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu_backend::winograd {

HWY_EXPORT(spread_square);
HWY_EXPORT(gather_square);

void to_points(int side, const float* const* pixels, int64_t channels, float* target,
               PointLayout layout) {
  HWY_DYNAMIC_DISPATCH(spread_square)(side, pixels, channels, target, layout);
}

void from_points(int side, const float* source, int64_t point_stride, int64_t channels,
                 float* target, const int64_t* offsets, const Finish<float>& finish) {
  HWY_DYNAMIC_DISPATCH(gather_square)(side, source, point_stride, channels, target, offsets,
                                      finish);
}

}  // namespace tandem::cpu_backend::winograd
#endif
