// What the f32 kernels share. A file that Highway compiles once per instruction set
// includes this after <hwy/highway.h>; the guard lets it in once for each.
#if defined(TANDEM_VECTORS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_VECTORS_H
#undef TANDEM_VECTORS_H
#else
#define TANDEM_VECTORS_H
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

// The primitives that are more than one instruction, and ReLU.
template <class V>
HWY_INLINE V maximum(V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Ge(a, b), hn::IsNaN(a)), a, b);
}
template <class V>
HWY_INLINE V minimum(V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Le(a, b), hn::IsNaN(a)), a, b);
}
template <class V>
HWY_INLINE V rectified(V x) {
  return hn::IfThenZeroElse(hn::Le(x, hn::Zero(hn::DFromV<V>())), x);
}

}  // namespace tandem::cpu_backend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
