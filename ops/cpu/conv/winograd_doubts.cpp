// Where Winograd's method would round a result away.
#include <bit>

#include "tandem/ops/cpu/conv/winograd.h"
#include "tandem/ops/cpu/reduce/run_sums.h"

namespace tandem::cpu_backend::winograd {

Doubts doubts_of(const Square& patch, int side, int window, int stride, int64_t channels) {
  const int pixels = side * side;
  std::array<double, max_points> energies{};
  double total = 0;
  for (int i = 0; i < pixels; ++i)
    total += energies[i] = run_power_sums(patch[i], channels, 0).second;
  const double least = total / max_energy_ratio;
  // A spike also spoils the windows that hold it, if it meets a small weight there.
  const bool has_spike = 6 * std::count_if(energies.begin(), energies.begin() + pixels,
                                           [&](double energy) { return energy >= least; }) <=
                         pixels;
  Doubts doubts;
  for (int top = 0, bit = 1; top + window <= side; top += stride) {
    for (int left = 0; left + window <= side; left += stride, bit *= 2) {
      double energy = 0;
      for (int y = top; y < top + window; ++y) {
        for (int x = left; x < left + window; ++x) energy += energies[(y * side) + x];
      }
      if (has_spike || energy < least) doubts.outputs |= bit;
      if (energy < least && energy == 0) doubts.empty |= bit;
    }
  }
  return doubts;
}

// One tap that is far larger than another spoils the outputs at which it meets padding or zeros.
// And a tap of zeros, as in a causal mask, would not quite hide its pixel.
bool are_uneven(std::span<const int32_t> largest) {
  constexpr float max_ratio = 128;
  constexpr float max_weight = 1e15F;  // Times a patch of finite energy, it cannot overflow.
  const auto most = std::bit_cast<float>(std::ranges::max(largest));
  return !(most <= max_weight) || std::ranges::any_of(largest, [&](int32_t bits) {
    return std::bit_cast<float>(bits) * max_ratio < most;
  });
}

}  // namespace tandem::cpu_backend::winograd
