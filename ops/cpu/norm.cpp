// The per-channel sums of batch normalisation, over channels-last rows.
#include "tandem/ops/norm.h"

#include "tandem/ops/cpu/kernels.h"
#include "tandem/runtime/parallel.h"

namespace tandem::cpu_backend {
namespace {

// Adds the sums of g and of g * (x - centre) to `totals`. Rows are summed in T four at a time, and
// only a short block of them before the totals, which are double, take over.
template <class T, bool Moments>
void add_rows(const T* g, const T* x, const T* centre, int64_t rows, int64_t channels, T* block,
              double* totals) {
  constexpr int64_t block_rows = 128;
  const auto add = [&]<int Rows>(int64_t row) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) {
      T sum = 0;
      T products = 0;
      for (int r = 0; r < Rows; ++r) {
        const T centred = x[((row + r) * channels) + c] - centre[c];
        const T weight = Moments ? centred : g[((row + r) * channels) + c];
        sum += weight;
        products += weight * centred;
      }
      block[c] += sum;
      block[channels + c] += products;
    }
  };
  for (int64_t row = 0; row < rows;) {
    std::fill_n(block, 2 * channels, T{0});
    const int64_t end = std::min(rows, row + block_rows);
    for (; row + 4 <= end; row += 4) add.template operator()<4>(row);
    for (; row < end; ++row) add.template operator()<1>(row);
    for (int64_t c = 0; c < 2 * channels; ++c) totals[c] += block[c];
  }
}

// The moments are the same two sums with g = x - centre. Centring on a few rows' mean keeps the
// variance accurate where the mean is far larger than the spread.
template <class T>
void estimate_centre(const T* x, int64_t rows, int64_t channels, T* centre) {
  const int64_t samples = std::min<int64_t>(rows, 8);
  std::fill_n(centre, channels, T{0});
  for (int64_t sample = 0; sample < samples; ++sample) {
    const T* row = x + ((((2 * sample) + 1) * rows / (2 * samples)) * channels);
    for (int64_t c = 0; c < channels; ++c) centre[c] += row[c] / static_cast<T>(samples);
  }
}

template <class T, bool Moments>
KernelPtr channel_sums(const KernelRequest& request) {
  const int64_t channels = request.outputs[0].numel();
  const int64_t rows = request.inputs[0].numel() / channels;
  const int parts = useful_parts(request.threads, rows * channels, rows);
  const int64_t part_bytes = round_up(2 * channels * int64_t{sizeof(double) + sizeof(T)}, 64);
  const auto body = [=](const Buffers& buffers) {
    const auto totals_of = [&](int part) {
      return reinterpret_cast<double*>(buffers.workspace + (part * part_bytes));
    };
    const T* g = buffers.in<T>(0);
    const T* x = buffers.in<T>(Moments ? 0 : 1);
    if constexpr (Moments) estimate_centre(x, rows, channels, buffers.out<T>(0));
    const T* centre = Moments ? buffers.out<T>(0) : buffers.in<T>(2);
    parallel_for(parts, rows, [&](int64_t begin, int64_t end, int part) {
      double* totals = totals_of(part);
      std::fill_n(totals, 2 * channels, 0.0);
      add_rows<T, Moments>(g + (begin * channels), x + (begin * channels), centre, end - begin,
                           channels, reinterpret_cast<T*>(totals + (2 * channels)), totals);
    });
    for (int64_t c = 0; c < channels; ++c) {
      double first = 0;
      double second = 0;
      for (int part = 0; part < parts; ++part) {
        first += totals_of(part)[c];
        second += totals_of(part)[channels + c];
      }
      if constexpr (Moments) {
        const double shift = first / static_cast<double>(rows);
        first = centre[c] + shift;
        second = std::max((second / static_cast<double>(rows)) - (shift * shift), 0.0);
      }
      buffers.out<T>(0)[c] = static_cast<T>(first);
      buffers.out<T>(1)[c] = static_cast<T>(second);
    }
  };
  return make_kernel(body, parts * part_bytes);
}

}  // namespace

KernelPtr prepare_channel_sums(const KernelRequest& request) {
  return visit_float(request.inputs[0].dtype(), [&]<class T>() {
    return &request.op == &ops::channel_moments ? channel_sums<T, true>(request)
                                                : channel_sums<T, false>(request);
  });
}

}  // namespace tandem::cpu_backend
