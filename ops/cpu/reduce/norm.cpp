// The per-channel sums of batch normalisation, over channels-last rows.
#include "tandem/ops/norm.h"

#include <cmath>

#include "tandem/ops/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/reduce/norm.cpp"
#include "tandem/ops/cpu/stored_floats.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

// Channels-last pixels of `x` and of its weights `g`. With no `g`, the weights are x - centre.
template <class Stored>
struct ChannelRows {
  const Stored* g;
  const Stored* x;
  int64_t g_pitch, x_pitch;
  const Computed<Stored>* centre;
  int64_t rows, channels;
};

// Adds `Count` rows, `spacing` apart, for one vector of channels.
template <int Count, class D, class Stored, class T>
HWY_INLINE void add_vector(D d, const ChannelRows<Stored>& in, int64_t row, int64_t spacing,
                           int64_t c, T* sums) {
  const auto centre = hn::LoadU(d, in.centre + c);
  auto sum = hn::Zero(d);
  auto products = hn::Zero(d);
#pragma GCC unroll 4
  for (int i = 0; i < Count; ++i, row += spacing) {
    const auto centred = hn::Sub(load_floats(d, in.x + (row * in.x_pitch) + c), centre);
    const auto weight = in.g == nullptr ? centred : load_floats(d, in.g + (row * in.g_pitch) + c);
    sum = hn::Add(sum, weight);
    products = hn::MulAdd(weight, centred, products);
  }
  hn::StoreU(hn::Add(hn::LoadU(d, sums + c), sum), d, sums + c);
  hn::StoreU(hn::Add(hn::LoadU(d, sums + in.channels + c), products), d, sums + in.channels + c);
}

template <int Count, class Stored, class T>
HWY_INLINE void add_rows(const ChannelRows<Stored>& in, int64_t row, int64_t spacing, T* sums) {
  const hn::ScalableTag<T> wide;
  constexpr int64_t step = hn::MaxLanes(wide);
  int64_t c = 0;
  for (; c + step <= in.channels; c += step) add_vector<Count>(wide, in, row, spacing, c, sums);
  for (; c < in.channels; ++c) add_vector<Count>(hn::CappedTag<T, 1>(), in, row, spacing, c, sums);
}

// Adds each channel's sum of g to `totals`, and after those, its sum of g * (x - centre). `sums` is
// scratch of the same length.
//
// Only a short block of rows is summed in T before the totals, which are double, take over. Its
// rows come from four far-apart places, as several streams draw more bandwidth than one.
template <class Stored, class T>
HWY_NOINLINE void add_channel_sums(const ChannelRows<Stored> in, T* sums, double* totals) {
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

// The moments are the same two sums with g = x - centre. Centring on a few rows' mean keeps the
// variance accurate where the mean is far larger than the spread.
template <class Stored, class T>
void estimate_centre(const Stored* x, int64_t rows, int64_t channels, int64_t pitch, T* centre) {
  const int64_t samples = std::min<int64_t>(rows, 8);
  std::fill_n(centre, channels, T{0});
  for (int64_t sample = 0; sample < samples; ++sample) {
    const Stored* row = x + ((((2 * sample) + 1) * rows / (2 * samples)) * pitch);
    for (int64_t c = 0; c < channels; ++c) centre[c] += row[c] / static_cast<T>(samples);
  }
}

// One channel's distances from a centre: their mean, and that of their squares.
struct Distances {
  double centre, mean, mean_square;
};

// For a channel whose sums overflowed.
template <class Stored>
Distances distances_in_double(const Stored* x, int64_t rows, int64_t pitch) {
  const auto mean_of = [&](const auto& term) {
    double sum = 0;
    for (int64_t row = 0; row < rows; ++row) sum += term(x[row * pitch]);
    return sum / static_cast<double>(rows);
  };
  const double centre = mean_of([](double value) { return value; });
  return {centre, 0, mean_of([&](double value) { return (value - centre) * (value - centre); })};
}

template <class T>
void store_moments(const Buffers& buffers, int64_t channel, const Distances& from, double eps) {
  const T mean = static_cast<T>(from.centre + from.mean);
  const double variance = std::max(from.mean_square - (from.mean * from.mean), 0.0);
  buffers.out<T>(0)[channel] = mean;
  buffers.out<T>(1)[channel] = static_cast<T>(variance);
  buffers.out<T>(2)[channel] = static_cast<T>(mean - from.centre - from.mean);
  buffers.out<T>(3)[channel] = static_cast<T>(1 / std::sqrt(variance + eps));
}

template <class Stored, bool Moments>
KernelPtr channel_sums(const KernelRequest& request) {
  using T = Computed<Stored>;
  const int64_t channels = request.outputs[0].numel();
  const int64_t rows = request.inputs[0].numel() / channels;
  const int64_t g_pitch = pixel_pitch(request.inputs[0]);
  const int64_t x_pitch = pixel_pitch(request.inputs[Moments ? 0 : 1]);
  const int parts = useful_parts(request.threads, rows * channels, rows);
  const int64_t part_bytes = round_up(2 * channels * int64_t{sizeof(double) + sizeof(T)}, 64);
  const double eps = request.attrs.as<NormAttrs>().eps;
  const auto body = [=](const Buffers& buffers) {
    const auto totals_of = [&](int part) {
      return reinterpret_cast<double*>(buffers.workspace + (part * part_bytes));
    };
    const auto* g = buffers.in<Stored>(0);
    const auto* x = buffers.in<Stored>(Moments ? 0 : 1);
    if constexpr (Moments) estimate_centre(x, rows, channels, x_pitch, buffers.out<T>(0));
    const T* centre = Moments ? buffers.out<T>(0) : buffers.in<T>(2);
    parallel_for(parts, rows, [&](int64_t begin, int64_t end, int part) {
      double* totals = totals_of(part);
      std::fill_n(totals, 2 * channels, 0.0);
      add_channel_sums(
          ChannelRows<Stored>{Moments ? nullptr : g + (begin * g_pitch), x + (begin * x_pitch),
                              g_pitch, x_pitch, centre, end - begin, channels},
          reinterpret_cast<T*>(totals + (2 * channels)), totals);
    });
    for (int64_t c = 0; c < channels; ++c) {
      double first = 0;
      double second = 0;
      for (int part = 0; part < parts; ++part) {
        first += totals_of(part)[c];
        second += totals_of(part)[channels + c];
      }
      if constexpr (Moments) {
        const auto count = static_cast<double>(rows);
        store_moments<T>(buffers, c,
                         std::isfinite(second) ? Distances{centre[c], first / count, second / count}
                                               : distances_in_double(x + c, rows, x_pitch),
                         eps);
      } else {
        buffers.out<T>(0)[c] = static_cast<T>(first);
        buffers.out<T>(1)[c] = static_cast<T>(second);
      }
    }
  };
  return make_kernel(body, parts * part_bytes);
}

KernelPtr prepare_channel_sums(const KernelRequest& request) {
  return visit_stored_float(request.inputs[0].dtype(), [&]<class T>() {
    return &request.op == &ops::channel_moments ? channel_sums<T, true>(request)
                                                : channel_sums<T, false>(request);
  });
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
void add_norms(KernelTable& table) {
  const PrepareKernel prepare = [](const KernelRequest& request) {
    return TANDEM_WIDEST(prepare_channel_sums)(request);
  };
  add(table, prepare, {&ops::channel_moments, &ops::channel_sums});
}
#endif

}  // namespace tandem::cpu_backend
