#include "tandem/bench/study/internal/limits.h"

#include "tandem/ops/create.h"
#include "tandem/runtime/internal/clock.h"
#include "tandem/runtime/internal/rounding.h"
#include "tandem/runtime/parallel.h"
#include "tandem/runtime/settings.h"

#define HWY_TARGET_INCLUDE "tandem/bench/study/limits.cpp"
#include "tandem/ops/cpu/vectors.h"

namespace tandem::bench {
TANDEM_BEGIN_PER_TARGET

using namespace cpu_backend::HWY_NAMESPACE;

HWY_INLINE void keep(Vector value) {
  [[maybe_unused]] const volatile float kept = hn::GetLane(hn::SumOfLanes(Tag{}, value));
}

// Enough independent chains to fill every pipeline.
template <int... Chain>
int64_t run_chains() {
  constexpr int64_t steps = 1 << 20;
  const volatile float unknown = 0.5F;
  const Vector half = hn::Set(Tag{}, unknown);
  std::array sums{hn::Set(Tag{}, unknown + Chain)...};
  for (int64_t step = 0; step < steps; ++step) sums = {hn::MulAdd(sums[Chain], half, half)...};
  (keep(sums[Chain]), ...);
  return 2 * lanes * steps * int64_t{sizeof...(Chain)};
}

// Side by side, as several streams draw more than one.
template <int... Stream>
int64_t read_streams(const float* values, int64_t count, int64_t passes) {
  // An odd number of cache lines keeps the streams in different sets.
  const int64_t length = ((count / int64_t{sizeof...(Stream)} / 16 - 1) | 1) * 16;
  std::array sums{(static_cast<void>(Stream), hn::Zero(Tag{}))...};
  for (int64_t pass = 0; pass < passes; ++pass) {
    for (int64_t i = 0; i < length; i += lanes)
      sums = {hn::Add(sums[Stream], hn::LoadU(Tag{}, values + (Stream * length) + i))...};
  }
  (keep(sums[Stream]), ...);
  return passes * length * int64_t{sizeof...(Stream) * sizeof(float)};
}

int64_t multiply_and_add() { return run_chains<0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11>(); }

int64_t read_memory(const float* values, int64_t count, int64_t passes) {
  return read_streams<0, 1, 2, 3, 4, 5, 6, 7>(values, count, passes);
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
namespace {

// `work(part)` returns how much it did, which is the same for every part.
double best_rate(const auto& work) {
  vector_instructions();  // Applies TANDEM_MAX_VECTORS.
  double best = 0;
  for (int attempt = 0; attempt < 8; ++attempt) {
    int64_t each = 0;
    const double start = detail::steady_seconds();
    parallel_for(num_threads(), num_threads(), [&](int64_t, int64_t, int part) {
      const int64_t done = work(part);
      if (part == 0) each = done;
    });
    const double time = detail::steady_seconds() - start;
    best = std::max(best, static_cast<double>(each * num_threads()) / time);
  }
  return best;
}

}  // namespace

double measure_peak_flops() {
  return best_rate([](int) { return TANDEM_WIDEST(multiply_and_add)(); });
}

double measure_bandwidth(int64_t bytes) {
  constexpr int64_t least_read = 8 << 20;
  const int64_t count = round_up(std::max<int64_t>(bytes / 4 / num_threads(), 1), 1024);
  const DeviceScope on_host(cpu());
  const Tensor block = ones({count * num_threads()});
  return best_rate([&, values = block.span<float>().data()](int part) {
    return TANDEM_WIDEST(read_memory)(values + (part * count), count, ceil_div(least_read, count));
  });
}
#endif

}  // namespace tandem::bench
