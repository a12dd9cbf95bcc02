// The scalar primitives, which are all that a back end must implement. Every other elementwise op
// is a formula: a generic function of Numbers. Compiled, it is the op's CPU routine; recorded, it
// is the op's body in a Program.
#pragma once

#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "tandem/ops/internal/program.h"

/// For each function that a formula calls: a call that stayed would keep its loop from vectorising.
/// With GCC, so does a struct that is const.
#define TANDEM_INLINE [[gnu::always_inline]] inline

namespace tandem::ops {
extern const Op add, subtract, multiply, divide, truncate_divide, fmod, pow, maximum, minimum,
    negative, abs, sqrt, floor, equal, not_equal, less, less_equal, where;
/// A formula, which the nests of other ops use.
extern const Op log;
/// These occur only in formulas, and `fma` in the nests of a product.
extern const Op fma, at_least, at_most, copy_sign, power_of_two, exponent, significand;
}  // namespace tandem::ops

namespace tandem::formulas {

enum class Form : uint8_t { compiled, compiled_with_fma, recorded };

/// Where this thread's recorded Numbers put their steps, and the dtype that those compute in.
struct Recording {
  detail::Program* program;
  DType dtype;
};
inline thread_local Recording recording;

int record(const Op& op, std::initializer_list<int> operands, bool gives_bool);

/// One element. A C++ number converts to it. Integers wrap.
template <class T, Form How>
class Number {
  static constexpr bool is_recorded = How == Form::recorded;

 public:
  using Element = T;
  /// The element itself, or its value in the Program.
  using Held = std::conditional_t<is_recorded, int, T>;
  using Mask = std::conditional_t<is_recorded, Number, bool>;

  Number(std::in_place_t /*tag*/, Held given) : held(given) {}
  Number(double number) {
    if constexpr (is_recorded) {
      held = recording.program->number(static_cast<T>(number), recording.dtype);
    } else {
      held = static_cast<T>(number);
    }
  }

  friend Number operator+(Number a, Number b) { return run(ops::add, std::plus(), a, b); }
  friend Number operator-(Number a, Number b) { return run(ops::subtract, std::minus(), a, b); }
  friend Number operator*(Number a, Number b) {
    return run(ops::multiply, std::multiplies(), a, b);
  }
  friend Number operator/(Number a, Number b) { return run(ops::divide, std::divides(), a, b); }
  friend Number operator-(Number x) { return run(ops::negative, std::negate(), x); }

  friend Mask operator==(Number a, Number b) { return test(ops::equal, std::equal_to(), a, b); }
  friend Mask operator!=(Number a, Number b) {
    return test(ops::not_equal, std::not_equal_to(), a, b);
  }
  friend Mask operator<(Number a, Number b) { return test(ops::less, std::less(), a, b); }
  friend Mask operator<=(Number a, Number b) {
    return test(ops::less_equal, std::less_equal(), a, b);
  }
  friend Mask operator>(Number a, Number b) { return b < a; }
  friend Mask operator>=(Number a, Number b) { return b <= a; }

  friend Number where(Mask condition, Number a, Number b) {
    if constexpr (is_recorded) {
      return {std::in_place, record(ops::where, {condition.held, a.held, b.held}, false)};
    } else {
      return {std::in_place, condition ? a.held : b.held};
    }
  }

  /// In these two, NaN wins, and a tie gives `a`.
  friend Number maximum(Number a, Number b) {
    return run(ops::maximum, [](T x, T y) { return x >= y || std::isnan(x) ? x : y; }, a, b);
  }
  friend Number minimum(Number a, Number b) {
    return run(ops::minimum, [](T x, T y) { return x <= y || std::isnan(x) ? x : y; }, a, b);
  }
  /// In these two, a NaN stays, and a tie gives `x`. Each is one instruction.
  friend Number at_least(Number x, Number low) {
    return run(ops::at_least, [](T y, T bound) { return y < bound ? bound : y; }, x, low);
  }
  friend Number at_most(Number x, Number high) {
    return run(ops::at_most, [](T y, T bound) { return y > bound ? bound : y; }, x, high);
  }
  friend Number abs(Number x) {
    return run(ops::abs, [](T y) { return std::abs(+y); }, x);
  }
  friend Number sqrt(Number x) {
    return run(ops::sqrt, [](T y) { return std::sqrt(y); }, x);
  }
  friend Number floor(Number x) {
    return run(ops::floor, [](T y) { return std::floor(y); }, x);
  }
  friend Number pow(Number a, Number b) {
    return run(ops::pow, [](T x, T y) { return std::pow(x, y); }, a, b);
  }
  friend Number copy_sign(Number size, Number sign) {
    return run(ops::copy_sign, [](T x, T y) { return std::copysign(x, y); }, size, sign);
  }

  /// `a * b + c`, rounded once where the processor can, and otherwise twice.
  friend Number fma(Number a, Number b, Number c) {
    const auto compute = [](T x, T y, T z) {
      return How == Form::compiled_with_fma ? std::fma(x, y, z) : (x * y) + z;
    };
    return run(ops::fma, compute, a, b, c);
  }

  /// 2^n, for a whole n that makes it a normal number.
  friend Number power_of_two(Number n) {
    const auto compute = [](T y) {
      return std::bit_cast<T>(std::bit_cast<Bits>(y + (unit + bias)) << fraction_bits);
    };
    return run(ops::power_of_two, compute, n);
  }
  /// A positive normal `x` is `significand(x) * 2^exponent(x)`, with the first in [1, 2).
  friend Number exponent(Number x) {
    const auto compute = [](T y) {
      const Bits biased = std::bit_cast<Bits>(y) >> fraction_bits;
      return std::bit_cast<T>(biased | std::bit_cast<Bits>(unit)) - (unit + bias);
    };
    return run(ops::exponent, compute, x);
  }
  friend Number significand(Number x) {
    const auto compute = [](T y) {
      const Bits fraction = std::bit_cast<Bits>(y) & ((Bits{1} << fraction_bits) - 1);
      return std::bit_cast<T>(fraction | std::bit_cast<Bits>(T{1}));
    };
    return run(ops::significand, compute, x);
  }

  Held held;

 private:
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  static constexpr unsigned fraction_bits = std::numeric_limits<T>::digits - 1;
  static constexpr T bias = std::numeric_limits<T>::max_exponent - 1;
  /// Added to it, a small whole number is its lowest bits.
  static constexpr T unit = Bits{1} << fraction_bits;

  static Number run(const Op& op, auto compute, std::same_as<Number> auto... operands) {
    if constexpr (is_recorded) {
      return {std::in_place, record(op, {operands.held...}, false)};
    } else {
      return {std::in_place, static_cast<T>(compute(operands.held...))};
    }
  }

  static Mask test(const Op& op, auto compare, Number a, Number b) {
    if constexpr (is_recorded) {
      return {std::in_place, record(op, {a.held, b.held}, true)};
    } else {
      return compare(a.held, b.held);
    }
  }
};

}  // namespace tandem::formulas
