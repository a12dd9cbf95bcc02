// The routines of cast and copy.
#include <cmath>
#include <cstring>

#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/elementwise.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/elementwise/conversions.cpp"
#include "tandem/ops/cpu/stored_floats.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

template <class From, class To>
void convert(const void* const* inputs, void* output, int64_t count) {
  convert_floats(static_cast<const From*>(inputs[0]), static_cast<To*>(output), count);
}

Routine find_conversion(DType input, DType output) {
  if (input == f32 && output == f16) return convert<float, Half>;
  if (input == f32 && output == bf16) return convert<float, BFloat16>;
  if (input == f16 && output == f32) return convert<Half, float>;
  return input == bf16 && output == f32 ? convert<BFloat16, float> : nullptr;
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
namespace {

// Compilers vectorise bytes but not bools, so a bool is handled as the byte 0 or 1.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

template <class To>
struct Convert {
  template <class From>
  Stored<To> operator()(From value) const {
    if constexpr (std::is_class_v<From>) {
      return (*this)(static_cast<float>(value));
    } else if constexpr (std::is_class_v<To>) {
      return To(static_cast<float>(value));
    } else if constexpr (std::is_integral_v<To> && !std::is_same_v<To, bool> &&
                         std::is_floating_point_v<From>) {
      using Limits = std::numeric_limits<To>;
      if (value >= static_cast<From>(Limits::max())) return Limits::max();
      if (value <= static_cast<From>(Limits::min())) return Limits::min();
      return std::isnan(value) ? To{0} : static_cast<To>(value);
    } else {
      return static_cast<To>(value);
    }
  }
};

}  // namespace

Routine conversion(DType input, DType output) {
  if (input == output) {
    return visit_bits(size_of(input), []<class T>() -> Routine {
      return [](const void* const* inputs, void* target, int64_t count) {
        std::memmove(target, inputs[0], count * sizeof(T));
      };
    });
  }
  if (const Routine vectorised = TANDEM_WIDEST(find_conversion)(input, output)) return vectorised;
  return visit_dtype(input, [&]<class From>() {
    return visit_dtype(output, []<class To>() {
      return detail::scalar_routine<Convert<To>, 1, Stored<To>, Stored<From>>();
    });
  });
}
#endif

}  // namespace tandem::cpu_backend
