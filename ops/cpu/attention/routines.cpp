#include "tandem/ops/cpu/attention/routines.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/attention/routines.cpp"
#include "tandem/ops/cpu/stored_floats.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

using attending::KnownOfQueries;
using attending::Masking;
using attending::Product;
using attending::StoredRows;

constexpr int64_t line_bytes = 64;

template <class T>
struct Blocks {
  using D = hn::ScalableTag<T>;
  using V = hn::Vec<D>;
  static constexpr D d{};
  static constexpr int64_t side = hn::MaxLanes(D{});
  static constexpr int64_t panel = 2 * side;
  static constexpr T hidden = -std::numeric_limits<T>::infinity();

  static HWY_INLINE V load(const T* source) { return hn::LoadU(d, source); }
  static HWY_INLINE void store(V values, T* target) { hn::StoreU(values, d, target); }

  // For x <= 0, or NaN. What would be subnormal, and so slow to multiply by, is 0.
  static HWY_INLINE V exponential(V x) {
    constexpr bool is_f32 = sizeof(T) == 4;
    // For |rest| <= ln 2 / 2: a minimax fit in f32, and Taylor's series in f64.
    static constexpr auto series = [] {
      if constexpr (is_f32) {
        return std::array<T, 7>{1, 1, 0.49999997, 0.16666543, 0.0416672, 0.008366579, 0.0013882493};
      } else {
        std::array<T, 14> terms{1};
        for (size_t i = 1; i < terms.size(); ++i) terms[i] = terms[i - 1] / static_cast<T>(i);
        return terms;
      }
    }();
    // Adding it rounds to a whole number, whose lowest bits are then the biased exponent.
    const V shift = hn::Set(d, T{is_f32 ? 0x1.8p23 + 127 : 0x1.8p52 + 1023});
    const V biased = hn::MulAdd(x, hn::Set(d, std::numbers::log2e_v<T>), shift);
    const V n = hn::Sub(biased, shift);
    // Rounding ln 2 moves the result less than rounding `x` did.
    const V rest = hn::MulAdd(n, hn::Set(d, -std::numbers::ln2_v<T>), x);
    V sum = hn::Set(d, series.back());
#pragma GCC unroll 16
    for (size_t i = 2; i <= series.size(); ++i)
      sum = hn::MulAdd(sum, rest, hn::Set(d, series[series.size() - i]));
    const V power = hn::BitCast(
        d, hn::ShiftLeft<is_f32 ? 23 : 52>(hn::BitCast(hn::RebindToUnsigned<D>(), biased)));
    return hn::IfThenZeroElse(hn::Lt(x, hn::Set(d, T{is_f32 ? -86 : -707})), hn::Mul(sum, power));
  }

  // What is taken from the scores. If all are hidden, taking their largest would give NaN.
  static HWY_INLINE V shift_for(V largest) {
    return hn::IfThenZeroElse(hn::Eq(largest, hn::Set(d, hidden)), largest);
  }

  // Whether or not a NaN wins, it reaches the result through the sum.
  static HWY_INLINE V larger(V candidate, V best) { return hn::Max(candidate, best); }

  template <int64_t Rows>
  static void strip(const Product<T>& p, int64_t row) {
    const int64_t a_pitch = p.a_pitch;
    const int64_t c_pitch = p.c_pitch;
    const bool adds = p.adds;
    for (int64_t column = 0; column < p.columns; column += panel) {
      V sums[2 * Rows];
#pragma GCC unroll 16
      for (V& sum : sums) sum = hn::Zero(d);
      const T* a = p.a + (row * a_pitch);
      const T* b = p.b + column;
      for (int64_t k = 0; k < p.depth; ++k, a += p.a_step, b += p.b_pitch) {
#pragma GCC unroll 16
        for (int64_t i = 0; i < 2 * Rows; ++i)
          sums[i] = hn::MulAdd(hn::Set(d, a[i / 2 * a_pitch]), load(b + (i % 2 * side)), sums[i]);
      }
      V factors[2] = {hn::Set(d, T{1}), hn::Set(d, T{1})};
      if (p.factors != nullptr) {
        factors[0] = load(p.factors + column);
        factors[1] = load(p.factors + column + side);
      }
      T* const c = p.c + (row * c_pitch) + column;
#pragma GCC unroll 16
      for (int64_t i = 0; i < 2 * Rows; ++i) {
        T* const target = c + (i / 2 * c_pitch) + (i % 2 * side);
        store(adds ? hn::MulAdd(load(target), factors[i % 2], sums[i]) : sums[i], target);
      }
    }
  }

  // Strips of fewer than four rows would wait for their own sums.
  static void multiply(const Product<T>& p) {
    constexpr std::array strips{strip<1>, strip<2>, strip<3>, strip<4>, strip<5>, strip<6>};
    for (int64_t row = 0; row < p.rows;) {
      const int64_t left = p.rows - row;
      const int64_t rows = left == 7 || left == 8 ? 4 : std::min<int64_t>(left, 6);
      strips[rows - 1](p, row);
      row += rows;
    }
  }

  static void scale_panel(T* values, int64_t rows, const T* factors) {
    const V first = load(factors);
    const V second = load(factors + side);
    for (int64_t row = 0; row < rows; ++row, values += panel) {
      store(hn::Mul(load(values), first), values);
      store(hn::Mul(load(values + side), second), values + side);
    }
  }

  // Of neighbouring lanes.
  static HWY_INLINE V sum_pairs(V first, V second) {
#if HWY_TARGET == HWY_SCALAR
    return hn::Add(first, second);
#else
    return hn::Add(hn::ConcatEven(d, second, first), hn::ConcatOdd(d, second, first));
#endif
  }

  // Each vector gets an equal run of the lanes, which add up to its own sum.
  template <int64_t Count>
  static HWY_INLINE V sum_each(const V* vectors) {
    if constexpr (Count == 1) {
      return vectors[0];
    } else {
      return sum_pairs(sum_each<Count / 2>(vectors), sum_each<Count / 2>(vectors + (Count / 2)));
    }
  }

  template <int64_t Count, class Stored>
  static HWY_INLINE void fetch(const Stored*& next) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < Count; i += line_bytes / int64_t{sizeof(Stored)})
      __builtin_prefetch(next + i, 0, 2);
    next += Count;
  }

  // For each query, `sum_each` of its products with `Count` keys. The sums of at most half a
  // vector's worth of keys fit in registers.
  template <class Stored, int64_t Rows, int64_t Count>
  static HWY_INLINE void score_tile(const T* queries, const StoredRows& keys, int64_t first,
                                    V* scores) {
    if constexpr (Count == side && side > 1) {
      V later[Rows];
      score_tile<Stored, Rows, side / 2>(queries, keys, first, scores);
      score_tile<Stored, Rows, side / 2>(queries, keys, first + (side / 2), later);
#pragma GCC unroll 4
      for (int64_t i = 0; i < Rows; ++i) scores[i] = sum_pairs(scores[i], later[i]);
    } else {
      const int64_t width = keys.width;
      const auto* next = static_cast<const Stored*>(keys.next) + (first * width);
      const Stored* own[Count];
#pragma GCC unroll 8
      for (int64_t i = 0; i < Count; ++i)
        own[i] =
            static_cast<const Stored*>(keys.first) + (std::min(first + i, keys.count - 1) * width);
      V sums[Rows * Count];
#pragma GCC unroll 24
      for (V& sum : sums) sum = hn::Zero(d);
      for (int64_t j = 0; j < width; j += side) {
        fetch<Count * side>(next);
#pragma GCC unroll 24
        for (int64_t i = 0; i < Rows * Count; ++i) {
          V& sum = sums[(i % Rows * Count) + (i / Rows)];
          sum = hn::MulAdd(load(queries + (i % Rows * width) + j),
                           load_floats(d, own[i / Rows] + j), sum);
        }
      }
#pragma GCC unroll 4
      for (int64_t i = 0; i < Rows; ++i) scores[i] = sum_each<Count>(sums + (i * Count));
    }
  }

  template <class Stored, int64_t Rows = 3>
  static void score(const T* queries, int64_t rows, const StoredRows& keys, T* scores,
                    int64_t pitch) {
    for (; rows >= Rows; rows -= Rows, queries += Rows * keys.width, scores += Rows * pitch) {
      for (int64_t first = 0; first < keys.count; first += side) {
        V found[Rows];
        score_tile<Stored, Rows, side>(queries, keys, first, found);
#pragma GCC unroll 4
        for (int64_t i = 0; i < Rows; ++i) store(found[i], scores + (i * pitch) + first);
      }
    }
    if constexpr (Rows > 1) score<Stored, Rows - 1>(queries, rows, keys, scores, pitch);
  }

  template <class Stored, int64_t Rows, int64_t Vectors>
  static HWY_INLINE void add_weighted_tile(const T* weights, int64_t pitch,
                                           const StoredRows& values, int64_t column, T* target) {
    const int64_t width = values.width;
    const auto* value = static_cast<const Stored*>(values.first) + column;
    const auto* next = static_cast<const Stored*>(values.next) + (column * values.count);
    V sums[Rows * Vectors];
#pragma GCC unroll 16
    for (V& sum : sums) sum = hn::Zero(d);
    for (int64_t k = 0; k < values.count; ++k, value += width) {
      fetch<Vectors * side>(next);
#pragma GCC unroll 16
      for (int64_t i = 0; i < Rows * Vectors; ++i) {
        sums[i] = hn::MulAdd(hn::Set(d, weights[(i % Rows * pitch) + k]),
                             load_floats(d, value + (i / Rows * side)), sums[i]);
      }
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < Rows * Vectors; ++i) {
      T* const place = target + (i % Rows * width) + column + (i / Rows * side);
      store(hn::Add(load(place), sums[i]), place);
    }
  }

  template <class Stored, int64_t Rows = 3>
  static void add_weighted(const T* weights, int64_t pitch, int64_t rows, const StoredRows& values,
                           T* sums) {
    for (; rows >= Rows; rows -= Rows, weights += Rows * pitch, sums += Rows * values.width) {
      int64_t column = 0;
      for (; column + (2 * panel) <= values.width; column += 2 * panel)
        add_weighted_tile<Stored, Rows, 4>(weights, pitch, values, column, sums);
      if (column < values.width)
        add_weighted_tile<Stored, Rows, 2>(weights, pitch, values, column, sums);
    }
    if constexpr (Rows > 1) add_weighted<Stored, Rows - 1>(weights, pitch, rows, values, sums);
  }

  static attending::RowRoutines<T> for_rows_of(DType stored) {
    if constexpr (std::is_same_v<T, float>) {
      if (stored == f16) return {score<Half>, add_weighted<Half>};
      if (stored == bf16) return {score<BFloat16>, add_weighted<BFloat16>};
    }
    return {score<T>, add_weighted<T>};
  }

  template <Masking How>
  static void apply_mask_as(const T* mask, T* scores, int64_t count) {
    const V hiding = hn::Set(d, How == Masking::adds_or_hides ? hidden : T{0});
    const V filler = hn::Set(d, How == Masking::zeroes_at_zero ? T{0} : hidden);
    for (int64_t i = 0; i < count; i += side) {
      const V given = load(mask + i);
      V score = load(scores + i);
      if constexpr (How >= Masking::adds_or_hides) score = hn::Add(score, given);
      if constexpr (How != Masking::adds)
        score = hn::IfThenElse(hn::Eq(given, hiding), filler, score);
      store(score, scores + i);
    }
  }

  static void apply_mask(const T* mask, Masking masking, T* scores, int64_t count) {
    using enum Masking;
    constexpr std::array ways{apply_mask_as<hides_at_zero>, apply_mask_as<zeroes_at_zero>,
                              apply_mask_as<adds_or_hides>, apply_mask_as<adds>};
    ways[static_cast<size_t>(masking)](mask, scores, count);
  }

  static int64_t length_above(const T* values, int64_t count, T floor) {
    while (count >= side && hn::AllTrue(d, hn::Le(load(values + count - side), hn::Set(d, floor))))
      count -= side;
    while (count > 0 && values[count - 1] <= floor) --count;
    return count;
  }

  static T magnitude(const T* values, int64_t count) {
    V most = hn::Zero(d);
    V zeros = most;
    for (int64_t i = 0; i < count; i += panel) {
      const V first = hn::Abs(load(values + i));
      const V second = hn::Abs(load(values + i + side));
      const V both = hn::Add(first, second);
      most = hn::Max(most, hn::Max(first, second));
      zeros = hn::Or(zeros, hn::Sub(both, both));
    }
    return hn::GetLane(hn::MaxOfLanes(d, most)) + hn::GetLane(hn::SumOfLanes(d, zeros));
  }

  static void weigh_panel(T* scores, int64_t keys, T* largest, T* total, T* factors) {
    V most[2] = {load(largest), load(largest + side)};
    for (int64_t key = 0; key < keys; ++key) {
      for (int64_t j = 0; j < 2; ++j)
        most[j] = larger(load(scores + (key * panel) + (j * side)), most[j]);
    }
    for (int64_t j = 0; j < panel; j += side) {
      const V shift = shift_for(most[j / side]);
      V sum = hn::Zero(d);
      for (int64_t key = 0; key < keys; ++key) {
        T* const place = scores + (key * panel) + j;
        const V term = exponential(hn::Sub(load(place), shift));
        store(term, place);
        sum = hn::Add(sum, term);
      }
      const V factor = exponential(hn::Sub(load(largest + j), shift));
      store(factor, factors + j);
      store(hn::MulAdd(load(total + j), factor, sum), total + j);
      store(most[j / side], largest + j);
    }
  }

  static T weigh_row(T* scores, int64_t keys, T& largest, T& total) {
    V most = hn::Set(d, largest);
    for (int64_t key = 0; key < keys; key += side) most = larger(load(scores + key), most);
    most = hn::MaxOfLanes(d, most);
    const V shift = shift_for(most);
    V sum = hn::Zero(d);
    for (int64_t key = 0; key < keys; key += side) {
      const V term = exponential(hn::Sub(load(scores + key), shift));
      store(term, scores + key);
      sum = hn::Add(sum, term);
    }
    const T factor = hn::GetLane(exponential(hn::Sub(hn::Set(d, largest), shift)));
    total = (total * factor) + hn::GetLane(hn::SumOfLanes(d, sum));
    largest = hn::GetLane(most);
    return factor;
  }

  static void differentiate(const T* scores, const T* slopes, int64_t keys, KnownOfQueries<T> known,
                            T* weights, T* score_slopes, int64_t pitch) {
    for (int64_t j = 0; j < panel; j += side) {
      const V largest = load(known.largest + j);
      const V share = load(known.share + j);
      const V mean_slope = load(known.mean_slope + j);
      for (int64_t key = 0; key < keys; ++key) {
        // A score that was summed in another order may pass the largest.
        const V shifted = hn::Sub(load(scores + (key * panel) + j), largest);
        const V capped = hn::IfThenZeroElse(hn::Gt(shifted, hn::Zero(d)), shifted);
        const V weight = hn::Mul(exponential(capped), share);
        store(weight, weights + (key * pitch) + j);
        store(hn::Mul(weight, hn::Sub(load(slopes + (key * panel) + j), mean_slope)),
              score_slopes + (key * pitch) + j);
      }
    }
  }

  static attending::Routines<T> all() {
    return {side,         multiply,  scale_panel, for_rows_of, apply_mask,
            length_above, magnitude, weigh_panel, weigh_row,   differentiate};
  }
};

attending::Routines<float> f32_routines() { return Blocks<float>::all(); }
attending::Routines<double> f64_routines() { return Blocks<double>::all(); }

TANDEM_END_PER_TARGET

#if HWY_ONCE
template <>
attending::Routines<float> attending::widest_routines() {
  return TANDEM_WIDEST(f32_routines)();
}

template <>
attending::Routines<double> attending::widest_routines() {
  return TANDEM_WIDEST(f64_routines)();
}
#endif

}  // namespace tandem::cpu_backend
