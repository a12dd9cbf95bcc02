#include "tandem/ops/math.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/internal/exponential.h"
#include "tandem/ops/internal/formula.h"
#include "tandem/runtime/core_ops.h"

namespace tandem {

using namespace formulas;
using detail::apply_to_floats;

namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

/// log(x) + `correction`, which is small.
template <class V>
TANDEM_INLINE V logarithm(V x, std::same_as<V> auto... correction) {
  const auto is_subnormal = x < Limits<V>::min();
  const V normal = where(is_subnormal, x * 0x1p64, x);
  // x is 2^n (1 + f), where 1 + f is m / unit.
  const V m = significand(normal);
  const V unit = where(m < std::numbers::sqrt2, V(1), 2);
  const V n = exponent(normal) + (unit - where(is_subnormal, V(65), 1));
  const V f = fma(m, fma(unit, -0.5, 1.5), -1);
  const V s = (m - unit) / (m + unit);
  const V z = s * s;
  // log(1 + f) is 2 atanh(s), and 2s is f - sf.
  // (2 atanh(s) / s - 2) / z, for |s| < 0.172.
  const V rest =
      polynomial(z, {0.66666776, 0.39977527, 0.29872143},
                 {0.6666666666666734, 0.3999999999941361, 0.2857142874265139, 0.22222198543635444,
                  0.18183565982264016, 0.15314005268354475, 0.1479643052006669});
  const V y = fma(n, std::numbers::ln2, fma(s, fma(z, rest, -f), (f + ... + correction)));
  return where(x <= 0, where(x < 0, V(not_a_number), -infinity), where(x < infinity, y, x));
}

template <class V>
TANDEM_INLINE V log_of_one_plus(V x) {
  const V sum = x + 1;
  return copy_sign(logarithm(sum, (x - (sum - 1)) / sum), x);  // With what rounding took.
}

/// An angle, as whole quarter turns and a rest of at most an eighth of a turn.
template <class V>
struct Angle {
  V quarters;
  V sine;  ///< Of the rest, as is the cosine.
  V cosine;
};

/// Gives NaN where `x` is too large for its products with the parts of pi / 2 to be exact.
template <class V>
TANDEM_INLINE Angle<V> split_angle(V x) {
  constexpr std::array parts =
      is_f32<V>
          ? std::array{0x1.922p0, -0x1.2cp-18, 0x1.11p-26, 0x1.68c234p-39}
          : std::array{0x1.921fb58p0, -0x1.dde974p-27, 0x1.1a626331p-54, 0x1.1701b839a252p-88};
  const V n = rounded_product(x, 2 * std::numbers::inv_pi);
  const V exact = fma(n, -parts[1], fma(n, -parts[0], x));
  const V r = fma(n, -parts[2], exact);
  const V lost = fma(n, -parts[3], fma(n, -parts[2], exact - r));
  const V z = where(abs(x) < (is_f32<V> ? 8000 : 1.5e6), r * r, not_a_number);
  // (sin(r) / r - 1) / z and (cos(r) - 1) / z, for |r| <= pi / 4.
  const V odd = polynomial(z, {-0.16666655, 0.008332169, -0.00019516014},
                           {-0.16666666666666632, 0.008333333333322205, -0.0001984126982963302,
                            2.755731362876825e-06, -2.505074786683038e-08, 1.5896182148518103e-10});
  const V even =
      polynomial(z, {-0.5, 0.041666623, -0.0013886747, 2.4388813e-05},
                 {-0.5, 0.041666666666666484, -0.001388888888886341, 2.4801587284745068e-05,
                  -2.755731326882864e-07, 2.0875599486729034e-09, -1.1354058220306623e-11});
  return {n, r + fma(r * z, odd, lost), 1 + fma(z, even, -(r * lost))};
}

/// sin(x + `quarters` * pi / 2).
template <class V>
TANDEM_INLINE V shifted_sine(V x, double quarters) {
  auto [turned, sine, cosine] = split_angle(x);
  const V n = turned + quarters;
  const V quadrant = fma(rounded_product(n, 0.25), -4, n);  // From -2 to 2.
  const auto is_odd = abs(quadrant) == 1;
  return where(is_odd, cosine, sine) * where(is_odd, quadrant, 1 - abs(quadrant));
}

/// The angle of the point (x, y).
template <class V>
TANDEM_INLINE V angle_of(V y, V x) {
  using std::numbers::pi;
  const auto is_steep = abs(y) > abs(x);
  const V low = where(is_steep, abs(x), abs(y));
  const V high = where(is_steep, abs(y), abs(x));
  const V t = where(low == high, where(low == 0, low, 1), low / high);
  const V z = t * t;
  // (atan(t) / t - 1) / z, for t <= 1.
  const V rest = polynomial(z,
                            {-0.33333302, 0.19998638, -0.14265245, 0.10957574, -0.084194556,
                             0.05823455, -0.03145575, 0.011064491, -0.0018272294},
                            {-0.33333333333333093,    0.19999999999955437,   -0.14285714282802453,
                             0.11111111013659611,     -0.09090907119418165,  0.07692281188601864,
                             -0.06666415011878066,    0.05880592637539841,   -0.05253805919129546,
                             0.047232946089900515,    -0.042217211165718034, 0.03669359452943196,
                             -0.029985676824341643,   0.022085282471859025,  -0.013995114770903446,
                             0.007263453164346275,    -0.002919394455498219, 0.0008435045431903479,
                             -0.00015480169455820865, 1.3489777785453807e-05});
  const V flat = fma(t * z, rest, t);
  const V acute = where(is_steep, (pi / 2) - flat, flat);
  return copy_sign(where(copy_sign(V(1), x) < 0, pi - acute, acute), y);
}

/// e^|x| / 8 - `less`, which stays finite as long as cosh(x) does.
template <class V>
TANDEM_INLINE V eighth_of_exp(V x, double less) {
  auto [n, excess] = split_exp(at_most(abs(x), is_f32<V> ? 90 : 711));
  const V scale = power_of_two(n - 3);
  return fma(scale, excess, scale - less);
}

/// From here on, 1 is lost beside a square, and asinh(x) and acosh(x) are log(2x).
constexpr double far_out = 0x1p60;

/// For an op whose derivative, `Slope{}(input)`, takes several steps: 16 bits round only once.
template <class Slope>
constexpr Gradient with_slope(Slope /*slope*/) {
  return from_input([](const Tensor& g, const Tensor& x) {
    return cast(g * Slope{}(detail::widened(x)), x.dtype());
  });
}

Tensor one_less_square(const Tensor& x) { return (1 - x) * (1 + x); }

Tensor apply_rounding(const Op& op, const Tensor& x) {
  return is_float(x.dtype()) ? apply(op, {x}) : x;
}

}  // namespace

// Named here, because inside the definition of `ops::sqrt`, `sqrt` is the op.
constexpr auto root = [](auto x) { return sqrt(x); };
constinit const Op ops::sqrt = elementwise<1>(
    "sqrt", root, from_output([](const Tensor& g, const Tensor& y) { return g / (y * 2); }),
    {.expression = "sqrt(a)"});
Tensor sqrt(const Tensor& x) { return apply_to_floats(ops::sqrt, x); }

constexpr Op rsqrt_op = elementwise<1>(
    "rsqrt", [](auto x) { return 1 / sqrt(x); },
    from_output([](const Tensor& g, const Tensor& y) { return g * (y * square(y) * -0.5); }));
Tensor rsqrt(const Tensor& x) { return apply_to_floats(rsqrt_op, x); }

constinit const Op ops::exp =
    elementwise<1>("exp", Approximation{[](auto x) { return exponential(x); }},
                   from_output([](const Tensor& g, const Tensor& y) { return g * y; }));
Tensor exp(const Tensor& x) { return apply_to_floats(ops::exp, x); }

constexpr Op expm1_op =
    elementwise<1>("expm1", Approximation{[]<class V>(V x) {
                     auto [n, excess] = split_exp(between(x, -40, is_f32<V> ? 89 : 710));
                     const V half = power_of_two(n - 1);  // 2^n itself may overflow.
                     return where(abs(x) < 0x1p-60, x, fma(half, excess, half - 0.5) * 2);
                   }},
                   from_input([](const Tensor& g, const Tensor& x) { return g * exp(x); }));
Tensor expm1(const Tensor& x) { return apply_to_floats(expm1_op, x); }

constinit const Op ops::log =
    elementwise<1>("log", Approximation{[](auto x) { return logarithm(x); }},
                   from_input([](const Tensor& g, const Tensor& x) { return g / x; }));
Tensor log(const Tensor& x) { return apply_to_floats(ops::log, x); }

constexpr Op log1p_op =
    elementwise<1>("log1p", Approximation{[](auto x) { return log_of_one_plus(x); }},
                   from_input([](const Tensor& g, const Tensor& x) { return g / (x + 1); }));
Tensor log1p(const Tensor& x) { return apply_to_floats(log1p_op, x); }

constexpr Op sin_op =
    elementwise<1>("sin",
                   Approximation{[](auto x) { return where(x == 0, x, shifted_sine(x, 0)); },
                                 [](auto x) { return std::sin(x); }},
                   from_input([](const Tensor& g, const Tensor& x) { return g * cos(x); }),
                   {.expression = "sin(a)"});
Tensor sin(const Tensor& x) { return apply_to_floats(sin_op, x); }

constexpr Op cos_op = elementwise<1>(
    "cos",
    Approximation{[](auto x) { return shifted_sine(x, 1); }, [](auto x) { return std::cos(x); }},
    from_input([](const Tensor& g, const Tensor& x) { return -(g * sin(x)); }),
    {.expression = "cos(a)"});
Tensor cos(const Tensor& x) { return apply_to_floats(cos_op, x); }

constexpr Op tan_op = elementwise<1>(
    "tan",
    Approximation{[](auto x) {
                    auto [n, sine, cosine] = split_angle(x);
                    const auto is_even = rounded_product(n, 0.5) * 2 == n;
                    const auto y = where(is_even, sine, -cosine) / where(is_even, cosine, sine);
                    return where(x == 0, x, y);
                  },
                  [](auto x) { return std::tan(x); }},
    from_output([](const Tensor& g, const Tensor& y) { return g * (square(y) + 1); }),
    {.expression = "tan(a)"});
Tensor tan(const Tensor& x) { return apply_to_floats(tan_op, x); }

constexpr Op atan2_op = elementwise<2>(
    "atan2", Approximation{[](auto y, auto x) { return angle_of(y, x); }},
    {{reads_input(0) | reads_input(1), reads_input(0) | reads_input(1)}, [](GradientCall& call) {
       const Tensor y = detail::widened(call.input(0));
       const Tensor x = detail::widened(call.input(1));
       // Scaled, so that the squares stay in range. The scale cancels, so it needs no gradient.
       const Tensor largest = stop_gradient(maximum(abs(y), abs(x)));
       const Tensor is_flat = logical_or(largest == 0, largest == infinity);
       const Tensor scale = where(is_flat, 1, largest);
       const Tensor v = where(is_flat, 0, y) / scale;
       const Tensor u = where(is_flat, 0, x) / scale;
       const Tensor share =
           detail::widened(call.upstream()) / where(is_flat, infinity, square(u) + square(v));
       call.give(0, [&] { return cast(share * u / scale, call.upstream().dtype()); });
       call.give(1, [&] { return cast(-(share * v / scale), call.upstream().dtype()); });
     }});
Tensor atan2(const Operand& y, const Operand& x) {
  return detail::apply_arithmetic(atan2_op, y, x, detail::Needs::floats);
}

constexpr Op asin_op = elementwise<1>(
    "asin", Approximation{[](auto x) { return angle_of(x, sqrt((1 - x) * (1 + x))); }},
    with_slope([](const Tensor& x) { return rsqrt(one_less_square(x)); }));
Tensor asin(const Tensor& x) { return apply_to_floats(asin_op, x); }

constexpr Op acos_op = elementwise<1>(
    "acos", Approximation{[](auto x) { return angle_of(sqrt((1 - x) * (1 + x)), x); }},
    with_slope([](const Tensor& x) { return -rsqrt(one_less_square(x)); }));
Tensor acos(const Tensor& x) { return apply_to_floats(acos_op, x); }

constexpr Op atan_op =
    elementwise<1>("atan", Approximation{[]<class V>(V x) { return angle_of(x, V(1)); }},
                   with_slope([](const Tensor& x) { return 1 / (square(x) + 1); }));
Tensor atan(const Tensor& x) { return apply_to_floats(atan_op, x); }

constexpr Op sinh_op =
    elementwise<1>("sinh", Approximation{[](auto x) {
                     // With m = e^x - 1, it is (m + m / (m + 1)) / 2, in which nothing cancels.
                     const auto eighth = eighth_of_exp(x, 0.125);
                     const auto size = fma(eighth, 4, eighth / fma(eighth, 2, 0.25));
                     return where(abs(x) < 0x1p-60, x, copy_sign(size, x));
                   }},
                   from_input([](const Tensor& g, const Tensor& x) { return g * cosh(x); }));
Tensor sinh(const Tensor& x) { return apply_to_floats(sinh_op, x); }

constexpr Op cosh_op =
    elementwise<1>("cosh", Approximation{[](auto x) {
                     const auto eighth = eighth_of_exp(x, 0);
                     return fma(eighth, 4, 0.0625 / eighth);
                   }},
                   from_input([](const Tensor& g, const Tensor& x) { return g * sinh(x); }));
Tensor cosh(const Tensor& x) { return apply_to_floats(cosh_op, x); }

constexpr Op asinh_op = elementwise<1>(
    "asinh", Approximation{[]<class V>(V x) {
      const V size = abs(x);
      const V beyond = where(size > far_out, 0, size * size / (1 + sqrt(fma(size, size, 1))));
      const V doubling = where(size > far_out, V(std::numbers::ln2), 0);
      return copy_sign(log_of_one_plus(size + beyond) + doubling, x);
    }},
    with_slope([](const Tensor& x) {
      const Tensor within = clip(x, -far_out, far_out);
      return rsqrt(square(within) + 1) * (far_out / maximum(abs(x), far_out));
    }));
Tensor asinh(const Tensor& x) { return apply_to_floats(asinh_op, x); }

constexpr Op acosh_op =
    elementwise<1>("acosh", Approximation{[]<class V>(V x) {
                     const V beyond = where(x > far_out, 0, sqrt((x - 1) * (x + 1)));
                     const V doubling = where(x > far_out, V(std::numbers::ln2), 0);
                     return where(x < 1, not_a_number, log_of_one_plus(x - 1 + beyond) + doubling);
                   }},
                   with_slope([](const Tensor& x) { return rsqrt(x - 1) * rsqrt(x + 1); }));
Tensor acosh(const Tensor& x) { return apply_to_floats(acosh_op, x); }

constexpr Op atanh_op =
    elementwise<1>("atanh", Approximation{[](auto x) {
                     return copy_sign(log_of_one_plus(abs(x) / (1 - abs(x)) * 2) * 0.5, x);
                   }},
                   with_slope([](const Tensor& x) { return 1 / one_less_square(x); }));
Tensor atanh(const Tensor& x) { return apply_to_floats(atanh_op, x); }

// GELU runs it after every product, so it takes no exponential.
template <class V>
TANDEM_INLINE V erf_of_f32(V x) {
  // erf(x) / x - 1, for |x| <= 7/8.
  const V near = short_polynomial(
      x * x, {0.12837917, -0.3761258, 0.112827145, -0.026799604, 0.0050429683, -0.00062543934});
  // The fourth root of 1 - erf(7/8 + t), until erf rounds to 1.
  const V t = at_most(abs(x) - 0.875, 3.25);
  const V root =
      short_polynomial(t, {0.6816724, -0.41415462, -0.015025171, 0.05196471, -0.00035214116,
                           -0.006106516, 0.0010878443, 0.00010816482, -3.2163505e-05});
  const V squared = root * root;
  return where(t < 0, fma(x, near, x), copy_sign(fma(squared, squared, -1), x));
}

template <class V>
TANDEM_INLINE V erf_of_f64(V x) {
  // erf(x) / x - 1, for |x| <= 1.
  const V near =
      polynomial(x * x, {0.12837916709551256, -0.3761263890318355, 0.11283791670945248,
                         -0.026866170643275577, 0.0052239776074193564, -0.0008548325989543265,
                         0.00012055295316968232, -1.4924744612571564e-05, 1.6447517227487654e-06,
                         -1.620917360592777e-07, 1.3722970522541857e-08, -7.801184954702158e-10});
  // log(1 - erf(1 + t)), until erf rounds to 1.
  const V far =
      polynomial(between(abs(x), 1, 6) - 1,
                 {-1.8496055099332482, -2.6389675142347664, -0.8431072563599264,
                  -0.04156109801406457, 0.010033825058249766, -0.0019779004325437203,
                  0.00023731317368912855, 2.630553232874164e-05, -2.7217224023948325e-05,
                  9.697379590228233e-06, -2.1589130249404535e-06, 2.2528142643089837e-07,
                  4.669081064810034e-08, -2.8892625521259145e-08, 7.271022740930806e-09,
                  -1.0903394589177413e-09, 9.446520812040622e-11, -3.654720250828966e-12});
  auto [n, excess] = split_exp(far);
  return where(abs(x) < 1, fma(x, near, x), copy_sign(fma(-1 - excess, power_of_two(n), 1), x));
}

constexpr Op erf_op = elementwise<1>(
    "erf", Approximation{[]<class V>(V x) { return is_f32<V> ? erf_of_f32(x) : erf_of_f64(x); }},
    from_input([](const Tensor& g, const Tensor& x) {
      return g * (exp(-square(x)) * (2 * std::numbers::inv_sqrtpi));
    }));
Tensor erf(const Tensor& x) { return apply_to_floats(erf_op, x); }

constexpr auto rounded_down = [](auto x) { return floor(x); };
constinit const Op ops::floor =
    elementwise<1>("floor", rounded_down, {}, {.expression = "floor(a)"});
Tensor floor(const Tensor& x) { return apply_to_floats(ops::floor, x); }

constexpr Op ceil_op = elementwise<1>("ceil", Approximation{[](auto x) { return -floor(-x); }});
Tensor ceil(const Tensor& x) { return apply_rounding(ceil_op, x); }

constexpr Op trunc_op =
    elementwise<1>("trunc", Approximation{[](auto x) { return copy_sign(floor(abs(x)), x); }});
Tensor trunc(const Tensor& x) { return apply_rounding(trunc_op, x); }

// Each step is exact, so the rounding mode plays no part.
constexpr Op round_op = elementwise<1>(
    "round", Approximation{[](auto x) {
      const auto whole = floor(abs(x));
      const auto fraction = abs(x) - whole;
      const auto parity = whole - (floor(whole * 0.5) * 2);
      return copy_sign(whole + where(fraction > 0.5, 1, where(fraction == 0.5, parity, 0)), x);
    }});
Tensor round(const Tensor& x) { return apply_rounding(round_op, x); }

OpList families::math() {
  return {&ops::sqrt, &rsqrt_op, &ops::exp, &expm1_op,   &ops::log, &log1p_op, &sin_op,  &cos_op,
          &tan_op,    &atan2_op, &asin_op,  &acos_op,    &atan_op,  &sinh_op,  &cosh_op, &asinh_op,
          &acosh_op,  &atanh_op, &erf_op,   &ops::floor, &ceil_op,  &trunc_op, &round_op};
}

}  // namespace tandem
