#include "tandem/ops/random.h"

#include <cmath>
#include <numbers>

#include "tandem/ops/cpu/kernels.h"
#include "tandem/runtime/internal/philox.h"

namespace tandem::cpu_backend {
namespace {

// One Philox block gives two doubles or four floats.
template <class T, bool Normal>
auto block_values(const std::array<uint32_t, 4>& words) {
  constexpr bool wide = std::is_same_v<T, double>;
  using Real = std::conditional_t<wide, double, float>;
  constexpr int bits = significand_bits(Normal ? dtype_of<Real>() : dtype_of<T>());
  std::array<Real, wide ? 2 : 4> values;
  for (size_t i = 0; i < values.size(); ++i) {
    uint64_t word = uint64_t{words[i]} << 32U;
    if constexpr (wide) word |= words[i + 2];
    values[i] = static_cast<Real>(static_cast<int64_t>(word >> (64 - bits))) /
                static_cast<Real>(int64_t{1} << bits);
  }
  for (size_t i = 0; Normal && i < values.size(); i += 2) {  // Box-Muller
    const Real radius = std::sqrt(-2 * std::log(1 - values[i]));
    const Real angle = 2 * std::numbers::pi_v<Real> * values[i + 1];
    values[i] = radius * std::cos(angle);
    values[i + 1] = radius * std::sin(angle);
  }
  return values;
}

template <class T, bool Normal>
KernelPtr random_kernel(const KernelRequest& request) {
  const int64_t count = request.outputs[0].numel();
  return make_kernel(
      [count, parts = useful_parts(request.threads, 8 * count)](const Buffers& buffers) {
        constexpr int64_t per_block = std::is_same_v<T, double> ? 2 : 4;
        const uint64_t seed = buffers.in<uint64_t>(0)[0];
        const uint64_t draw = buffers.in<uint64_t>(0)[1];
        parallel_each(parts, ceil_div(count, per_block), [&](int64_t block) {
          const auto values = block_values<T, Normal>(philox(seed, draw, block));
          const int64_t first = block * per_block;
          for (int64_t i = 0; i < std::min(per_block, count - first); ++i)
            buffers.out<T>()[first + i] = T(values[i]);
        });
      });
}

KernelPtr prepare_random(const KernelRequest& request) {
  const auto make = [&]<class T>() {
    return &request.op == &ops::random_normal ? random_kernel<T, true>(request)
                                              : random_kernel<T, false>(request);
  };
  const DType dtype = request.outputs[0].dtype();
  if (dtype == f16) return make.operator()<Half>();
  return dtype == bf16 ? make.operator()<BFloat16>() : visit_float(dtype, make);
}

}  // namespace

void add_draws(KernelTable& table) {
  add(table, prepare_random, {&ops::random_uniform, &ops::random_normal});
}

}  // namespace tandem::cpu_backend
