// Winograd's transforms, a vector of channels at a time. Each is one function of a line, applied
// down the columns and along the rows.
#include <cmath>

#include "tandem/ops/cpu/conv/winograd.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/conv/winograd_transforms.cpp"
#include "tandem/ops/cpu/gemm/epilogue_vectors.h"

namespace tandem::cpu_backend::winograd {
TANDEM_BEGIN_PER_TARGET

using namespace cpu_backend::HWY_NAMESPACE;

template <int Size>
using Line = std::array<Vector, Size>;

HWY_INLINE Vector times(float factor, Vector x) { return hn::Mul(hn::Set(Tag{}, factor), x); }
HWY_INLINE Vector plus(Vector sum, float factor, Vector x) {
  return hn::MulAdd(hn::Set(Tag{}, factor), x, sum);
}

// Its points are 0, 1, -1 and infinity.
namespace two {

HWY_INLINE Line<4> patch(const Line<4>& d) {
  return {hn::Sub(d[0], d[2]), hn::Add(d[1], d[2]), hn::Sub(d[2], d[1]), hn::Sub(d[3], d[1])};
}

HWY_INLINE Line<4> filter(const Line<3>& g) {
  const Vector even = times(0.5F, hn::Add(g[0], g[2]));
  return {g[0], plus(even, 0.5F, g[1]), plus(even, -0.5F, g[1]), g[2]};
}

HWY_INLINE Line<2> result(const Line<4>& m) {
  return {hn::Add(hn::Add(m[1], m[2]), m[0]), hn::Add(hn::Sub(m[1], m[2]), m[3])};
}

}  // namespace two

// Its points are 0, a, -a, b, -b and infinity. These values of a and b lose several times less
// accuracy than the usual 1 and 2.
namespace four {

constexpr float a = 0.625F;
constexpr float b = 1.5F;
constexpr float aa = a * a;
constexpr float bb = b * b;

// The inverses of the Lagrange denominators, which the filter's side carries.
constexpr float at_0 = 1 / (aa * bb);
constexpr float at_a = 1 / (2 * aa * (aa - bb));
constexpr float at_b = 1 / (2 * bb * (bb - aa));

HWY_INLINE Line<6> patch(const Line<6>& d) {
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

HWY_INLINE Line<6> tile(const Line<4>& y) {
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

HWY_INLINE Line<6> filter(const Line<3>& g) {
  const Vector even_a = times(at_a, plus(g[0], aa, g[2]));
  const Vector even_b = times(at_b, plus(g[0], bb, g[2]));
  return {times(at_0, g[0]),
          plus(even_a, a * at_a, g[1]),
          plus(even_a, -a * at_a, g[1]),
          plus(even_b, b * at_b, g[1]),
          plus(even_b, -b * at_b, g[1]),
          g[2]};
}

HWY_INLINE Line<6> wide_filter(const Line<5>& g) {
  const Vector even_a = times(at_a, plus(g[0], aa, plus(g[2], aa, g[4])));
  const Vector even_b = times(at_b, plus(g[0], bb, plus(g[2], bb, g[4])));
  const Vector odd_a = plus(g[1], aa, g[3]);
  const Vector odd_b = plus(g[1], bb, g[3]);
  return {times(at_0, g[0]),
          plus(even_a, a * at_a, odd_a),
          plus(even_a, -a * at_a, odd_a),
          plus(even_b, b * at_b, odd_b),
          plus(even_b, -b * at_b, odd_b),
          g[4]};
}

// The transpose of a tile's transform, or for a side of 3, of `filter`.
template <int Side>
HWY_INLINE Line<Side> result(const Line<6>& m) {
  const Vector sum_a = hn::Add(m[1], m[2]);
  const Vector gap_a = hn::Sub(m[1], m[2]);
  const Vector sum_b = hn::Add(m[3], m[4]);
  const Vector gap_b = hn::Sub(m[3], m[4]);
  if constexpr (Side == 2) {
    return {hn::Add(hn::Add(m[0], sum_a), sum_b), plus(plus(m[5], a, gap_a), b, gap_b)};
  } else if constexpr (Side == 4) {
    return {hn::Add(hn::Add(m[0], sum_a), sum_b), plus(times(a, gap_a), b, gap_b),
            plus(times(aa, sum_a), bb, sum_b), plus(plus(m[5], a * aa, gap_a), b * bb, gap_b)};
  } else {
    return {plus(plus(times(at_0, m[0]), at_a, sum_a), at_b, sum_b),
            plus(times(a * at_a, gap_a), b * at_b, gap_b),
            plus(plus(m[5], aa * at_a, sum_a), bb * at_b, sum_b)};
  }
}

}  // namespace four

// The outer taps meet only even pixels: a filter of two, at the points 0, 1, -1, 1/2 and infinity.
// The middle tap meets the four odd ones, which are multiplied as they are.
namespace strided {

HWY_INLINE Line<9> patch(const Line<9>& d) {
  const Vector outer = plus(d[6], -0.5F, d[4]);
  const Vector gap = hn::Sub(d[6], d[2]);
  const Vector inner = plus(d[4], -0.5F, d[2]);
  return {plus(hn::Sub(outer, d[2]), 0.5F, d[0]),
          hn::Add(outer, inner),
          hn::Sub(outer, inner),
          gap,
          plus(hn::Sub(d[8], d[4]), -0.5F, gap),
          d[1],
          d[3],
          d[5],
          d[7]};
}

HWY_INLINE Line<9> filter(const Line<3>& g) {
  return {times(2, g[0]),
          hn::Add(g[0], g[2]),
          times(1.F / 3, hn::Sub(g[2], g[0])),
          times(-8.F / 3, plus(g[0], 0.5F, g[2])),
          g[2],
          g[1],
          g[1],
          g[1],
          g[1]};
}

HWY_INLINE Line<4> result(const Line<9>& m) {
  const Vector sum = hn::Add(m[1], m[2]);
  const Vector gap = hn::Sub(m[1], m[2]);
  return {hn::Add(hn::Add(sum, m[3]), hn::Add(m[0], m[5])), hn::Add(plus(gap, 0.5F, m[3]), m[6]),
          hn::Add(plus(sum, 0.25F, m[3]), m[7]),
          hn::Add(plus(gap, 0.125F, m[3]), hn::Add(m[4], m[8]))};
}

}  // namespace strided

constexpr bool is_filter(int side) { return side == 3 || side == 5; }

// The energy is summed in two halves, so that no addition waits for the one before.
template <int Side, int Points, Line<Points> (*Transform)(const Line<Side>&)>
HWY_INLINE void vectors_to_points(const float* const* pixels, int64_t channel, float* point,
                                  int64_t point_stride, Line<2>& energy) {
  std::array<Line<Side>, Points> rows;
#pragma GCC unroll 9
  for (int x = 0; x < Side; ++x) {
    Line<Side> column;
#pragma GCC unroll 9
    for (int y = 0; y < Side; ++y) column[y] = hn::LoadU(Tag{}, pixels[(y * Side) + x] + channel);
    if constexpr (!is_filter(Side)) {
#pragma GCC unroll 9
      for (int y = 0; y < Side; ++y)
        energy[y % 2] = hn::MulAdd(column[y], column[y], energy[y % 2]);
    }
    const Line<Points> transformed = Transform(column);
#pragma GCC unroll 9
    for (int y = 0; y < Points; ++y) rows[y][x] = transformed[y];
  }
#pragma GCC unroll 9
  for (int y = 0; y < Points; ++y) {
    const Line<Points> row = Transform(rows[y]);
#pragma GCC unroll 9
    for (int x = 0; x < Points; ++x) hn::StoreU(row[x], Tag{}, take_step(point, point_stride));
  }
}

template <int Side, int Points, Line<Points> (*Transform)(const Line<Side>&)>
float square_to_points(const float* const* pixels, int64_t channels, float* target,
                       PointLayout layout) {
  const Vector least = hn::Set(Tag{}, 0x1p-120F);  // Denormal sums would be slow.
  Line<2> energy{least, least};
  for (int64_t first = 0; first < channels; first += layout.run, target += layout.run_stride) {
    for (int64_t c = first; c < std::min(channels, first + layout.run); c += lanes)
      vectors_to_points<Side, Points, Transform>(pixels, c, target + (c - first),
                                                 layout.point_stride, energy);
  }
  return is_filter(Side) ? 0 : hn::GetLane(hn::SumOfLanes(Tag{}, hn::Add(energy[0], energy[1])));
}

HWY_INLINE bool exceeds(const float* values, int64_t count, float limit) {
  for (int64_t i = 0; i < count; i += lanes) {
    if (!hn::AllFalse(Tag{}, hn::Gt(hn::Abs(hn::LoadU(Tag{}, values + i)), hn::Set(Tag{}, limit))))
      return true;
  }
  return false;
}

// Each window spans the row and the column `Near`, or `Far`.
template <int Side, int Near, int Far>
bool is_even(const Square& patch, int64_t channels, float energy, const float* ignored) {
  const float limit = std::sqrt(energy) / std::sqrt(max_energy_ratio);
  bool are_large = true;
#pragma GCC unroll 4
  for (const int i :
       {(Near * Side) + Near, (Near * Side) + Far, (Far * Side) + Near, (Far * Side) + Far})
    are_large = are_large && (patch[i] == ignored || exceeds(patch[i], channels, limit));
  if (are_large) return true;
  for (int i = 0; i < Side * Side; ++i) {
    if (exceeds(patch[i], channels, 0)) return false;
  }
  return true;
}

// Ordinary data never reads the copy, so a large one goes past the caches.
void keep_taps(const float* filters, int64_t taps, float* target, PointLayout layout, bool is_large,
               int32_t* largest) {
  const hn::RebindToSigned<Tag> bits;
#pragma GCC unroll 3
  for (int64_t tap = 0; tap < taps; ++tap, target += layout.point_stride) {
    auto most = hn::LoadU(bits, largest + (tap * channel_multiple));
    float* run = target;
#pragma GCC unroll 4
    for (int64_t c = 0, within = 0; c < channel_multiple; c += lanes, within += lanes) {
      if (within == layout.run) {
        run += layout.run_stride;
        within = 0;
      }
      const Vector values = hn::LoadU(Tag{}, filters + (tap * channel_multiple) + c);
      if (is_large) {
        hn::Stream(values, Tag{}, run + within);
      } else {
        hn::Store(values, Tag{}, run + within);
      }
      most = hn::Max(most, hn::BitCast(bits, hn::Abs(values)));
    }
    hn::StoreU(most, bits, largest + (tap * channel_multiple));
  }
}

void stream_points(const float* points, int64_t count, float* target, PointLayout layout) {
  const int64_t gap = layout.run_stride - layout.run;
  for (; count > 0; --count, points += channel_multiple, target += layout.point_stride) {
#pragma GCC unroll 4
    for (int64_t c = 0; c < channel_multiple; c += lanes)
      hn::Stream(hn::LoadU(Tag{}, points + c), Tag{},
                 target + c + (c < layout.run ? 0 : c / layout.run * gap));
  }
}

// `Y` counts the rows of the square.
template <int Points, auto Transform, int... Y>
void points_to_square(const float* source, int64_t point_stride, int64_t channels, float* target,
                      const int64_t* offsets, const Finish<float>& given) {
  constexpr int side = sizeof...(Y);
  const Finish<float> finish = given;  // A copy that no store can alias.
  for (int64_t c = 0; c < channels; c += lanes) {
    std::array<Line<Points>, side> columns;
    const float* point = source + c;
#pragma GCC unroll 9
    for (int y = 0; y < Points; ++y) {
      Line<Points> row;
#pragma GCC unroll 9
      for (int x = 0; x < Points; ++x) row[x] = hn::LoadU(Tag{}, take_step(point, point_stride));
      const Line<side> transformed = Transform(row);
      ((columns[Y][y] = transformed[Y]), ...);
    }
#pragma GCC unroll 4
    for (int x = 0; x < side; ++x) {
      const Line<side> column = Transform(columns[x]);
      const std::array at{offsets[(Y * side) + x]...};
      if ((at[Y] | ...) >= 0) {
        finish_tile<1, Y...>(Tag{}, column, finish, target, at.data(), c);
      } else {
        ((at[Y] >= 0 ? finish_tile<1, 0>(Tag{}, {column[Y]}, finish, target, &at[Y], c) : void()),
         ...);
      }
    }
  }
}

template <int Side, int Points, Line<Points> (*Transform)(const Line<Side>&)>
constexpr ToPoints to_points{Side, square_to_points<Side, Points, Transform>};

template <int Points, auto Transform, int... Y>
constexpr FromPoints from_points{sizeof...(Y), points_to_square<Points, Transform, Y...>};

Method find_method(Form form) {
  switch (form) {
    case Form::tiles_of_two:
      return {to_points<4, 4, two::patch>,
              to_points<3, 4, two::filter>,
              from_points<4, two::result, 0, 1>,
              is_even<4, 1, 2>,
              keep_taps,
              stream_points};
    case Form::tiles_of_four:
      return {to_points<6, 6, four::patch>,
              to_points<3, 6, four::filter>,
              from_points<6, four::result<4>, 0, 1, 2, 3>,
              is_even<6, 1, 3>,
              keep_taps,
              stream_points};
    case Form::stride_of_two:
      return {to_points<9, 9, strided::patch>,
              to_points<3, 9, strided::filter>,
              from_points<9, strided::result, 0, 1, 2, 3>,
              is_even<9, 2, 6>,
              keep_taps,
              stream_points};
    case Form::wide_filters:
      return {to_points<6, 6, four::patch>,
              to_points<5, 6, four::wide_filter>,
              from_points<6, four::result<2>, 0, 1>,
              is_even<6, 2, 3>,
              keep_taps,
              stream_points};
    default:
      return {to_points<6, 6, four::patch>,
              to_points<4, 6, four::tile>,
              from_points<6, four::result<3>, 0, 1, 2>,
              is_even<6, 1, 3>,
              keep_taps,
              stream_points};
  }
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
Method method_of(Form form) { return TANDEM_WIDEST(find_method)(form); }
#endif

}  // namespace tandem::cpu_backend::winograd
