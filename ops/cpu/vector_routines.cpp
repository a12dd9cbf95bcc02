// The f32 elementwise routines. Highway compiles this file once per instruction set, and picks one
// at run time. An element's result never depends on its place in a run, so tiling changes no bit.
#include <array>
#include <limits>
#include <numbers>
#include <utility>

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/math.h"
#include "tandem/ops/norm.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/ops/cpu/vector_routines.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/contrib/math/math-inl.h>
#include "tandem/ops/cpu/vector_math.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu_backend::HWY_NAMESPACE {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

template <class Function, size_t... Index>
void map(const void* const* inputs, void* output, int64_t count) {
  const std::array<const float*, sizeof...(Index)> in{static_cast<const float*>(inputs[Index])...};
  auto* out = static_cast<float*>(output);
  const hn::ScalableTag<float> wide;
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + lanes <= count; i += lanes) {
    hn::StoreU(Function{}(wide, hn::LoadU(wide, in[Index] + i)...), wide, out + i);
  }
  const hn::CappedTag<float, 1> one;
  for (; i < count; ++i)
    hn::StoreU(Function{}(one, hn::LoadU(one, in[Index] + i)...), one, out + i);
}

// Highway's math functions cover finite ranges; these add the special values.

struct Exp {
  HWY_INLINE auto operator()(auto d, auto x) const {
    const auto clamped = hn::Max(hn::Min(x, hn::Set(d, 89.0F)), hn::Set(d, -105.0F));
    return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(d, clamped));
  }
};

struct Log {
  HWY_INLINE auto operator()(auto d, auto x) const {
    auto y = hn::IfThenElse(hn::Lt(x, hn::Set(d, infinity)), hn::Log(d, x), x);
    y = hn::IfThenElse(hn::Eq(x, hn::Zero(d)), hn::Set(d, -infinity), y);
    return hn::IfThenElse(hn::Lt(x, hn::Zero(d)),
                          hn::Set(d, std::numeric_limits<float>::quiet_NaN()), y);
  }
};

// The ratio puts back what rounding took from 1 + x.
struct Log1p {
  HWY_INLINE auto operator()(auto d, auto x) const {
    const auto sum = hn::Add(x, hn::Set(d, 1.0F));
    const auto kept = hn::Sub(sum, hn::Set(d, 1.0F));
    return hn::IfThenElse(hn::Or(hn::Eq(kept, hn::Zero(d)), hn::Eq(x, hn::Set(d, infinity))), x,
                          hn::Mul(Log{}(d, sum), hn::Div(x, kept)));
  }
};

struct Tanh {
  HWY_INLINE auto operator()(auto d, auto x) const {
    return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(d, x));
  }
};

struct Sigmoid {
  HWY_INLINE auto operator()(auto d, auto x) const {
    return hn::Div(hn::Set(d, 1.0F), hn::Add(hn::Set(d, 1.0F), Exp{}(d, hn::Neg(x))));
  }
};

// The Maclaurin series near 0, and Abramowitz and Stegun's formula 7.1.26 beyond.
struct Erf {
  template <size_t N>
  static HWY_INLINE auto polynomial(auto d, auto x, const std::array<float, N>& highest_first) {
    auto sum = hn::Set(d, highest_first[0]);
    for (size_t i = 1; i < N; ++i) sum = hn::MulAdd(sum, x, hn::Set(d, highest_first[i]));
    return sum;
  }

  HWY_INLINE auto operator()(auto d, auto x) const {
    constexpr std::array series{-1.0F / 75600, 1.0F / 9360, -1.0F / 1320, 1.0F / 216,
                                -1.0F / 42,    1.0F / 10,   -1.0F / 3,    1.0F};
    constexpr std::array tail{1.061405429F,  -1.453152027F, 1.421413741F,
                              -0.284496736F, 0.254829592F,  0.0F};
    const auto one = hn::Set(d, 1.0F);
    const auto squared = hn::Mul(x, x);
    const auto near = hn::Mul(hn::Mul(x, hn::Set(d, 2 * std::numbers::inv_sqrtpi_v<float>)),
                              polynomial(d, squared, series));
    const auto t = hn::Div(one, hn::MulAdd(hn::Abs(x), hn::Set(d, 0.3275911F), one));
    const auto far = hn::NegMulAdd(polynomial(d, t, tail), Exp{}(d, hn::Neg(squared)), one);
    return hn::IfThenElse(hn::Lt(squared, hn::Set(d, 0.64F)), near, hn::CopySign(far, x));
  }
};

// The compiler vectorises this for bf16. For f16 it only finishes what the instructions leave.
template <class From, class To>
void convert(const void* const* inputs, void* output, int64_t count) {
  const auto* in = static_cast<const From*>(inputs[0]);
  auto* out = static_cast<To*>(output);
  int64_t i = 0;
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON
  const hn::ScalableTag<float> wide;
  const hn::Rebind<hwy::float16_t, decltype(wide)> narrow;
  for (; (std::is_same_v<From, Half> || std::is_same_v<To, Half>) && i + lanes <= count;
       i += lanes) {
    if constexpr (std::is_same_v<From, Half>) {
      const auto halves = hn::LoadU(narrow, reinterpret_cast<const hwy::float16_t*>(in + i));
      hn::StoreU(hn::PromoteTo(wide, halves), wide, out + i);
    } else if constexpr (std::is_same_v<To, Half>) {
      hn::StoreU(hn::DemoteTo(narrow, hn::LoadU(wide, in + i)), narrow,
                 reinterpret_cast<hwy::float16_t*>(out + i));
    }
  }
#endif
  for (; i < count; ++i) out[i] = static_cast<To>(in[i]);
}

Routine find_conversion(DType input, DType output) {
  if (input == f32 && output == f16) return convert<float, Half>;
  if (input == f32 && output == bf16) return convert<float, BFloat16>;
  if (input == f16 && output == f32) return convert<Half, float>;
  return input == bf16 && output == f32 ? convert<BFloat16, float> : nullptr;
}

Routine find(const Op& op) {
  static constexpr auto routines = std::to_array<std::pair<const Op*, Routine>>({
      {&ops::add, map<Add, 0, 1>},
      {&ops::subtract, map<Subtract, 0, 1>},
      {&ops::multiply, map<Multiply, 0, 1>},
      {&ops::divide, map<Divide, 0, 1>},
      {&ops::multiply_add, map<MultiplyAdd, 0, 1, 2>},
      {&ops::normalise, map<Normalise, 0, 1, 2, 3>},
      {&ops::maximum, map<Maximum, 0, 1>},
      {&ops::minimum, map<Minimum, 0, 1>},
      {&ops::negative, map<Negative, 0>},
      {&ops::abs, map<Abs, 0>},
      {&ops::square, map<Square, 0>},
      {&ops::sqrt, map<Sqrt, 0>},
      {&ops::rsqrt, map<Rsqrt, 0>},
      {&ops::exp, map<Exp, 0>},
      {&ops::log, map<Log, 0>},
      {&ops::log1p, map<Log1p, 0>},
      {&ops::erf, map<Erf, 0>},
      {&ops::tanh, map<Tanh, 0>},
      {&ops::sigmoid, map<Sigmoid, 0>},
      {&ops::relu, map<Relu, 0>},
      {&ops::relu_gradient, map<ReluGradient, 0, 1>},
      {&ops::leaky_relu, map<LeakyRelu, 0, 1>},
      {&ops::leaky_relu_gradient, map<LeakyReluGradient, 0, 1, 2>},
  });
  for (const auto& [owner, routine] : routines) {
    if (owner == &op) return routine;
  }
  return nullptr;
}

}  // namespace
}  // namespace tandem::cpu_backend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu_backend {

HWY_EXPORT(find);
HWY_EXPORT(find_conversion);

Routine vector_routine(const Op& op) { return HWY_DYNAMIC_DISPATCH(find)(op); }

Routine vector_conversion(DType input, DType output) {
  return HWY_DYNAMIC_DISPATCH(find_conversion)(input, output);
}

}  // namespace tandem::cpu_backend
#endif
