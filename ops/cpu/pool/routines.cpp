// Pooling at one place, a vector of channels at a time.
#include "tandem/ops/cpu/pool/pool.h"
#include "tandem/ops/pool.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/pool/routines.cpp"
#include "tandem/ops/cpu/vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

// The offsets of a window's pixels, row by row.
class Taps {
 public:
  explicit Taps(const PoolPlace& place)
      : place_(&place),
        offset_(place.corner),
        columns_left_(place.columns),
        rows_left_(place.rows) {}

  Taps begin() const { return *this; }
  std::default_sentinel_t end() const { return {}; }
  bool operator==(std::default_sentinel_t /*end*/) const { return rows_left_ == 0; }
  int64_t operator*() const { return offset_; }
  HWY_INLINE void operator++() {
    offset_ += place_->channels;
    if (--columns_left_ != 0) return;
    columns_left_ = place_->columns;
    offset_ += place_->row_stride - (place_->columns * place_->channels);
    --rows_left_;
  }

 private:
  const PoolPlace* place_;
  int64_t offset_, columns_left_, rows_left_;
};

template <class D, class T>
HWY_INLINE hn::Vec<D> largest(D d, const T* x, const PoolPlace& place) {
  auto best = hn::LoadU(d, x + place.corner);
  for (const int64_t offset : Taps(place)) {
    const auto value = hn::LoadU(d, x + offset);
    best = hn::IfThenElse(hn::Or(hn::Gt(value, best), hn::IsNaN(value)), value, best);
  }
  return best;
}

// Each struct's `at` takes the first input, the image `x` and the output, from one channel on.
struct Max {
  template <class D, class T>
  static HWY_INLINE void at(D d, const T* /*first*/, const T* x, T* out, const PoolPlace& place) {
    hn::StoreU(largest(d, x, place), d, out + place.pooled);
  }
};

// Sends a value to the first largest pixel, or fetches one from there.
template <bool Sends>
struct Route {
  template <class D, class T>
  static HWY_INLINE void at(D d, const T* values, const T* x, T* out, const PoolPlace& place) {
    const auto best = largest(d, x, place);
    auto carried = Sends ? hn::LoadU(d, values + place.pooled) : hn::Zero(d);
    auto is_found = hn::FirstN(d, 0);
    for (const int64_t offset : Taps(place)) {
      const auto value = hn::LoadU(d, x + offset);
      const auto wins = hn::AndNot(is_found, hn::Or(hn::Eq(value, best), hn::IsNaN(value)));
      is_found = hn::Or(is_found, wins);
      if constexpr (Sends) {
        hn::StoreU(hn::Add(hn::LoadU(d, out + offset), hn::IfThenElseZero(wins, carried)), d,
                   out + offset);
      } else {
        carried = hn::IfThenElse(wins, hn::LoadU(d, values + offset), carried);
      }
    }
    if constexpr (!Sends) hn::StoreU(carried, d, out + place.pooled);
  }
};

struct AverageGradient {
  template <class D, class T>
  static HWY_INLINE void at(D d, const T* upstream, const T* /*x*/, T* out,
                            const PoolPlace& place) {
    const auto share = hn::Mul(hn::LoadU(d, upstream + place.pooled),
                               hn::Set(d, 1 / static_cast<T>(place.divisor)));
    for (const int64_t offset : Taps(place))
      hn::StoreU(hn::Add(hn::LoadU(d, out + offset), share), d, out + offset);
  }
};

template <class Rule, class T, int ImageInput>
void over_channels(const Buffers& buffers, const PoolPlace& given) {
  const PoolPlace place = given;  // A copy that no store can alias.
  const T* first = buffers.in<T>(0);
  const T* x = buffers.in<T>(ImageInput);
  T* out = buffers.out<T>();
  const hn::ScalableTag<T> wide;
  const auto step = static_cast<int64_t>(hn::Lanes(wide));
  int64_t c = 0;
  for (; c + step <= place.channels; c += step) Rule::at(wide, first + c, x + c, out + c, place);
  for (; c < place.channels; ++c) Rule::at(hn::CappedTag<T, 1>(), first + c, x + c, out + c, place);
}

// Sums in doubles, because a window may be a whole image.
template <class T>
void average(const Buffers& buffers, const PoolPlace& place) {
  constexpr int64_t chunk = 64;
  const double scale = 1 / static_cast<double>(place.divisor);
  for (int64_t first = 0; first < place.channels; first += chunk) {
    const int64_t count = std::min(chunk, place.channels - first);
    const T* x = buffers.in<T>(0) + first;
    std::array<double, chunk> totals{};
    for (const int64_t offset : Taps(place)) {
      for (int64_t c = 0; c < count; ++c) totals[c] += x[offset + c];
    }
    T* out = buffers.out<T>() + place.pooled + first;
    for (int64_t c = 0; c < count; ++c) out[c] = static_cast<T>(totals[c] * scale);
  }
}

template <class T>
PoolRoutine routine_of(const Op* op) {
  if (op == &ops::max_pool2d) return over_channels<Max, T, 0>;
  if (op == &ops::max_pool2d_gradient) return over_channels<Route<true>, T, 1>;
  if (op == &ops::max_pool2d_select) return over_channels<Route<false>, T, 1>;
  return op == &ops::avg_pool2d ? average<T> : over_channels<AverageGradient, T, 0>;
}

PoolRoutine find_pool_routine(const Op& op, DType dtype) {
  return dtype == f64 ? routine_of<double>(&op) : routine_of<float>(&op);
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
PoolRoutine pool_routine(const Op& op, DType dtype) {
  return TANDEM_WIDEST(find_pool_routine)(op, dtype);
}
#endif

}  // namespace tandem::cpu_backend
