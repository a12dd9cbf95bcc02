// The elementwise ops as plain loops, for every dtype. The hot f32 ones also have vector routines.
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/elementwise.h"
#include "tandem/ops/math.h"
#include "tandem/ops/norm.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::cpu_backend {
namespace {

using detail::scalar_routine;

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

Routine conversion(DType input, DType output) {
  if (input == output) {
    return visit_bits(size_of(input), []<class T>() -> Routine {
      return [](const void* const* inputs, void* target, int64_t count) {
        std::memmove(target, inputs[0], count * sizeof(T));
      };
    });
  }
  if (const Routine vectorised = vector_conversion(input, output)) return vectorised;
  return visit_dtype(input, [&]<class From>() {
    return visit_dtype(output, []<class To>() {
      return scalar_routine<Convert<To>, 1, Stored<To>, Stored<From>>();
    });
  });
}

Routine selection(DType input, DType /*output*/) {
  return visit_bits(size_of(input), []<class T>() -> Routine {
    return [](const void* const* inputs, void* target, int64_t count) {
      const auto* condition = static_cast<const uint8_t*>(inputs[0]);
      const auto* if_true = static_cast<const T*>(inputs[1]);
      const auto* if_false = static_cast<const T*>(inputs[2]);
      for (int64_t i = 0; i < count; ++i) {
        const T yes = if_true[i];
        const T no = if_false[i];
        static_cast<T*>(target)[i] = condition[i] != 0 ? yes : no;
      }
    };
  });
}

// The hardware traps on an integer divisor of 0, and on the lowest value over -1.
template <class T>
T truncated_quotient(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::trunc(a / b);
  } else {
    if (b == 0) return 0;
    return static_cast<T>(std::cmp_equal(b, -1) ? -a : a / b);
  }
}

template <class T>
T truncated_remainder(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::fmod(a, b);
  } else {
    return static_cast<T>(b == 0 || std::cmp_equal(b, -1) ? 0 : a % b);
  }
}

// `Out` is void for an op whose output has its inputs' type.
template <size_t Arity, class Out = void, class Function>
void for_numbers(const Op& op, Function /*function*/) {
  op.routine = [](DType input, DType /*output*/) {
    const auto of = []<class T>(T) {
      return scalar_routine<Function, Arity, std::conditional_t<std::is_void_v<Out>, T, Out>, T>();
    };
    if (is_float(input)) return input == f64 ? of(double{}) : of(float{});
    if (input == i64) return of(int64_t{});
    return input == i32 ? of(int32_t{}) : of(uint8_t{});
  };
}

template <size_t Arity, class Function>
void for_floats(const Op& op, Function function) {
  op.routine = elementwise_op<Arity>(op.name, function).routine;
}

}  // namespace

void install_routines() {
  ops::cast.routine = conversion;
  ops::copy.routine = conversion;
  ops::where.routine = selection;

  for_numbers<2>(ops::add, [](auto a, auto b) { return a + b; });
  for_numbers<2>(ops::subtract, [](auto a, auto b) { return a - b; });
  for_numbers<2>(ops::multiply, [](auto a, auto b) { return a * b; });
  for_numbers<2>(ops::truncate_divide, [](auto a, auto b) { return truncated_quotient(a, b); });
  for_numbers<2>(ops::fmod, [](auto a, auto b) { return truncated_remainder(a, b); });
  for_numbers<3>(ops::multiply_add, [](auto a, auto b, auto c) { return (a * b) + c; });
  for_numbers<2>(ops::maximum, [](auto a, auto b) { return beats(b, a) ? b : a; });
  for_numbers<2>(ops::minimum, [](auto a, auto b) { return a <= b || std::isnan(a) ? a : b; });
  for_numbers<1>(ops::negative, [](auto x) { return -x; });
  for_numbers<1>(ops::abs, [](auto x) { return std::abs(+x); });
  for_numbers<1>(ops::square, [](auto x) { return x * x; });
  for_numbers<1>(ops::sign,
                 []<class T>(T x) { return std::isnan(x) ? x : T(T(x > T{}) - T(x < T{})); });

  for_numbers<2, uint8_t>(ops::equal, [](auto a, auto b) { return a == b; });
  for_numbers<2, uint8_t>(ops::not_equal, [](auto a, auto b) { return a != b; });
  for_numbers<2, uint8_t>(ops::less, [](auto a, auto b) { return a < b; });
  for_numbers<2, uint8_t>(ops::less_equal, [](auto a, auto b) { return a <= b; });

  for_floats<2>(ops::divide, [](auto a, auto b) { return a / b; });
  for_floats<2>(ops::pow, [](auto a, auto b) { return std::pow(a, b); });
  for_floats<2>(ops::pow_slope, [](auto a, auto b) { return b == 0 ? 0 : b * std::pow(a, b - 1); });
  for_floats<4>(ops::normalise, [](auto x, auto centre, auto scale, auto shift) {
    return ((x - centre) * scale) + shift;
  });
  for_floats<1>(ops::sqrt, [](auto x) { return std::sqrt(x); });
  for_floats<1>(ops::rsqrt, [](auto x) { return 1 / std::sqrt(x); });
  for_floats<1>(ops::exp, [](auto x) { return std::exp(x); });
  for_floats<1>(ops::log, [](auto x) { return std::log(x); });
  for_floats<1>(ops::log1p, [](auto x) { return std::log1p(x); });
  for_floats<1>(ops::sin, [](auto x) { return std::sin(x); });
  for_floats<1>(ops::cos, [](auto x) { return std::cos(x); });
  for_floats<1>(ops::erf, [](auto x) { return std::erf(x); });
  for_floats<1>(ops::floor, [](auto x) { return std::floor(x); });
  for_floats<1>(ops::tanh, [](auto x) { return std::tanh(x); });
  for_floats<1>(ops::sigmoid, [](auto x) { return 1 / (1 + std::exp(-x)); });
  for_floats<1>(ops::relu, [](auto x) { return x <= 0 ? 0 : x; });
  for_floats<2>(ops::relu_gradient, [](auto g, auto y) { return y <= 0 ? 0 : g; });
  for_floats<2>(ops::leaky_relu, [](auto x, auto slope) { return x <= 0 ? x * slope : x; });
  for_floats<3>(ops::leaky_relu_gradient,
                [](auto g, auto x, auto slope) { return x <= 0 ? g * slope : g; });
}

Routine find_routine(const Op& op, DType input, DType output) {
  const Routine vectorised = input == f32 ? vector_routine(op) : nullptr;
  return vectorised != nullptr ? vectorised : op.routine(input, output);
}

}  // namespace tandem::cpu_backend
