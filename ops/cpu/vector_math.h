// The f32 elementwise ops on vectors. A file that Highway compiles once per instruction set
// includes this after <hwy/highway.h>; the guard lets it in once for each.
#if defined(TANDEM_VECTOR_MATH_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_VECTOR_MATH_H
#undef TANDEM_VECTOR_MATH_H
#else
#define TANDEM_VECTOR_MATH_H
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu_backend::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;
inline constexpr int64_t lanes = hn::MaxLanes(Tag{});

/// Steps a pointer, and gives its old value. It is hidden from the compiler, which would otherwise
/// keep an address for each unrolled use, on the stack.
template <class T>
HWY_INLINE T* take_step(T*& pointer, int64_t stride) {
  T* const before = pointer;
  pointer += stride;
  asm("" : "+r"(pointer));
  return before;
}

// Structs, because compilers do not give a lambda its namespace's instruction set.
#define TANDEM_VECTOR_FUNCTION(Name, result, ...)                                             \
  struct Name {                                                                               \
    HWY_INLINE auto operator()([[maybe_unused]] auto d, __VA_ARGS__) const { return result; } \
  }

TANDEM_VECTOR_FUNCTION(Add, hn::Add(a, b), auto a, auto b);
TANDEM_VECTOR_FUNCTION(Subtract, hn::Sub(a, b), auto a, auto b);
TANDEM_VECTOR_FUNCTION(Multiply, hn::Mul(a, b), auto a, auto b);
TANDEM_VECTOR_FUNCTION(Divide, hn::Div(a, b), auto a, auto b);
TANDEM_VECTOR_FUNCTION(MultiplyAdd, hn::Add(hn::Mul(a, b), c), auto a, auto b, auto c);
TANDEM_VECTOR_FUNCTION(Normalise, hn::Add(hn::Mul(hn::Sub(x, centre), scale), shift), auto x,
                       auto centre, auto scale, auto shift);
TANDEM_VECTOR_FUNCTION(Maximum, hn::IfThenElse(hn::Or(hn::Ge(a, b), hn::IsNaN(a)), a, b), auto a,
                       auto b);
TANDEM_VECTOR_FUNCTION(Minimum, hn::IfThenElse(hn::Or(hn::Le(a, b), hn::IsNaN(a)), a, b), auto a,
                       auto b);
TANDEM_VECTOR_FUNCTION(Negative, hn::Neg(x), auto x);
TANDEM_VECTOR_FUNCTION(Abs, hn::Abs(x), auto x);
TANDEM_VECTOR_FUNCTION(Square, hn::Mul(x, x), auto x);
TANDEM_VECTOR_FUNCTION(Sqrt, hn::Sqrt(x), auto x);
TANDEM_VECTOR_FUNCTION(Rsqrt, hn::Div(hn::Set(d, 1.0F), hn::Sqrt(x)), auto x);
TANDEM_VECTOR_FUNCTION(Relu, hn::IfThenZeroElse(hn::Le(x, hn::Zero(d)), x), auto x);
TANDEM_VECTOR_FUNCTION(ReluGradient, hn::IfThenZeroElse(hn::Le(y, hn::Zero(d)), g), auto g, auto y);
TANDEM_VECTOR_FUNCTION(LeakyRelu, hn::IfThenElse(hn::Le(x, hn::Zero(d)), hn::Mul(x, slope), x),
                       auto x, auto slope);
TANDEM_VECTOR_FUNCTION(LeakyReluGradient,
                       hn::IfThenElse(hn::Le(x, hn::Zero(d)), hn::Mul(g, slope), g), auto g, auto x,
                       auto slope);
#undef TANDEM_VECTOR_FUNCTION

}  // namespace tandem::cpu_backend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
