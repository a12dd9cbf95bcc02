#include "tandem/ops/cpu/reduce/channel_sums.h"

#include <algorithm>

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/reduce/channel_sums.cpp"
#include "tandem/ops/cpu/vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

// Adds `Count` rows, `spacing` apart, for one vector of channels.
template <int Count, class D, class T>
HWY_INLINE void add_vector(D d, const ChannelRows<T>& in, int64_t row, int64_t spacing, int64_t c,
                           T* sums) {
  const auto centre = hn::LoadU(d, in.centre + c);
  auto sum = hn::Zero(d);
  auto products = hn::Zero(d);
#pragma GCC unroll 4
  for (int i = 0; i < Count; ++i, row += spacing) {
    const auto centred = hn::Sub(hn::LoadU(d, in.x + (row * in.x_pitch) + c), centre);
    const auto weight = in.g == nullptr ? centred : hn::LoadU(d, in.g + (row * in.g_pitch) + c);
    sum = hn::Add(sum, weight);
    products = hn::MulAdd(weight, centred, products);
  }
  hn::StoreU(hn::Add(hn::LoadU(d, sums + c), sum), d, sums + c);
  hn::StoreU(hn::Add(hn::LoadU(d, sums + in.channels + c), products), d, sums + in.channels + c);
}

template <int Count, class T>
HWY_INLINE void add_rows(const ChannelRows<T>& in, int64_t row, int64_t spacing, T* sums) {
  const hn::ScalableTag<T> wide;
  constexpr int64_t step = hn::MaxLanes(wide);
  int64_t c = 0;
  for (; c + step <= in.channels; c += step) add_vector<Count>(wide, in, row, spacing, c, sums);
  for (; c < in.channels; ++c) add_vector<Count>(hn::CappedTag<T, 1>(), in, row, spacing, c, sums);
}

// Only a short block of rows is summed in T before the totals, which are double, take over. Its
// rows come from four far-apart places, as several streams draw more bandwidth than one.
template <class T>
void add_all(const ChannelRows<T> in, T* sums, double* totals) {
  constexpr int64_t block = 32;
  const int64_t quarter = in.rows / 4;
  for (int64_t first = 0; first <= quarter; first += block) {
    std::fill_n(sums, 2 * in.channels, T{0});
    for (int64_t row = first; row < std::min(quarter, first + block); ++row)
      add_rows<4>(in, row, quarter, sums);
    for (int64_t row = 4 * quarter; first == 0 && row < in.rows; ++row)
      add_rows<1>(in, row, 0, sums);
    for (int64_t c = 0; c < 2 * in.channels; ++c) totals[c] += sums[c];
  }
}

void add_floats(const ChannelRows<float>& rows, float* sums, double* totals) {
  add_all(rows, sums, totals);
}
void add_doubles(const ChannelRows<double>& rows, double* sums, double* totals) {
  add_all(rows, sums, totals);
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
void add_channel_sums(const ChannelRows<float>& rows, float* scratch, double* totals) {
  TANDEM_WIDEST(add_floats)(rows, scratch, totals);
}

void add_channel_sums(const ChannelRows<double>& rows, double* scratch, double* totals) {
  TANDEM_WIDEST(add_doubles)(rows, scratch, totals);
}
#endif

}  // namespace tandem::cpu_backend
